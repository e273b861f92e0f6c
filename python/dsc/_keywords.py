"""The keywords of `Engine` and its methods. Their annotations serve type checkers, and are checked at run time too."""

import difflib
import numbers
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, TypedDict, get_args, get_origin

FilePath = str | os.PathLike[str]
Json = Mapping[str, Any]


class Settings(TypedDict, total=False):
    """The keywords of `Engine`. Each means what the flag of that name does in `dsc batch --help`, and None is its
    default. `all_logits` is the flag of `dsc compile`, and makes `Engine.score` much faster."""

    set: Mapping[str, str | float | bool] | None
    checkpoint: FilePath | None
    random_weights: bool | None
    target: str | None
    weights: str | None
    activations: str | None
    cache: str | None
    exact: bool | None
    invariant: bool | None
    tuning: FilePath | None
    max_context: int | None
    max_batch: int | None
    prefill_chunk: int | None
    cache_tokens: int | None
    all_logits: bool | None
    draft: str | None
    draft_tokens: int | None
    draft_model: FilePath | None
    vision: bool | None
    no_fuse: bool | None
    no_skip: bool | None
    threads: int | None
    isa: str | None
    tp: int | None
    dp: int | None
    ep: int | None
    experts: str | None
    expert_cache: str | float | None
    resident_experts: str | float | None
    split: str | None


class Options(TypedDict, total=False):
    """The keywords of `Engine.generate`. Sampling that is not set comes from the checkpoint's generation_config.json.

    Attributes:
        max_tokens: The most tokens to generate. By default, a reply may fill the context.
        temperature: What the logits are divided by. 0 always takes the likeliest token.
        top_p: Keeps the likeliest tokens whose probabilities add up to this.
        top_k: Keeps this many of the likeliest tokens. 0 keeps all.
        min_p: Keeps the tokens that are at least this fraction as likely as the likeliest.
        seed: The same seed gives the same reply. By default each reply gets a new one, which it reports.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the tokens so far.
        frequency_penalty: What is subtracted from a token's logit for each time that it is in the reply.
        presence_penalty: What is subtracted from a token's logit if it is in the reply at all.
        logit_bias: An amount to add to the logit of each of these token ids.
        stop: Text before which the reply ends.
        ignore_eos: Whether to go on past end tokens.
        logprobs: Asks for each token's log-probability, and for those of this many of the likeliest, up to 20.
        schema: A JSON schema that the answer is held to.
    """

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    schema: Json | None


class ChatOptions(Options, total=False):
    """The keywords of `Engine.chat`, beside those of `Options`.

    Attributes:
        system: The system message, in place of any that opens the conversation.
        images: PNG, JPEG, WebP or GIF files, or their contents, to show the model after the last message.
        tools: The tools that the model may call, in the form of OpenAI's chat API.
        tool_choice: "auto", "none", "required", or the name of the one tool to call.
        parallel_tool_calls: False ends the reply before a second call.
        thinking: Whether to reason before answering. The default is what the model's makers chose.
        reasoning_effort: "low", "high", "max", or 1 to 100. It implies `thinking`.
        stop_anywhere: Whether `stop` counts in reasoning and tool calls too.
    """

    system: str | None
    images: Sequence[FilePath | bytes] | None
    tools: Sequence[Json] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: str | int | None
    stop_anywhere: bool | None


def check_keywords(function: str, given: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """Return the keywords that are not None. Raise TypeError for one that `declared` lacks or gives another type."""
    hints = declared.__annotations__
    for name, value in given.items():
        if name not in hints:
            advice = "".join(f"; did you mean '{near}'?" for near in difflib.get_close_matches(name, hints, 1))
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'{advice}")
        check_type(name, value, hints[name])
    return {name: value for name, value in given.items() if value is not None}


def check_type(name: str, value: object, hint: Any) -> None:
    """Raise TypeError unless the argument of this name has the type `hint`."""
    if not has_type(value, hint):
        expected = re.sub(r"\b(collections\.abc|typing|os)\.| \| None|^<class '|'>$", "", str(hint))
        raise TypeError(f"`{name}` must be {expected}, not {type(value).__name__}: {reprlib.repr(value)}")


def has_type(value: object, hint: Any) -> bool:
    """Whether `value` has the type `hint`. A bool is no number here, and text is no sequence."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(has_type(value, choice) for choice in arguments)
    if origin is Sequence:
        is_text = isinstance(value, str | bytes | bytearray)
        return not is_text and isinstance(value, Sequence) and all(has_type(item, arguments[0]) for item in value)
    if origin is Mapping:
        keys, values = arguments
        return isinstance(value, Mapping) and all(has_type(k, keys) and has_type(v, values) for k, v in value.items())
    if hint in (int, float):
        # The abstract classes take NumPy's numbers too.
        return isinstance(value, numbers.Integral if hint is int else numbers.Real) and not isinstance(value, bool)
    return hint is Any or isinstance(value, origin or hint)
