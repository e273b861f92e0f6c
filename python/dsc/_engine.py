"""The class `Engine`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from . import _convert, _native
from ._convert import Conversation, Prompt
from ._keywords import ChatOptions, FilePath, Options, Settings, check_type, has_type
from ._results import Reply, Score, Stream, wait_for

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Engine:
    """A model that is loaded and ready to run.

    Each method takes one prompt, or a list of prompts that run as a batch. Threads may share an engine, and their
    requests then run as a batch too. Unless `invariant` is False, a reply does not depend on what runs beside it.
    Waiting releases the GIL, and Ctrl-C cancels the call that is waiting.

    Args:
        model: A built-in model, a hub id, a checkpoint folder, or a .gguf, .dsc or model.toml file. The default is
            ./model.toml if there is one, and else a small built-in model.
        settings: The command line's flags for a model, such as `weights="q4"` or `max_context=4096`. See `Settings`.

    Raises:
        TypeError: A keyword is unknown, or an argument has the wrong type. The methods raise this too.
        InputError: An argument has a value that cannot be used. The methods raise this too.
        Error: The model could not be found, downloaded, compiled or loaded.
    """

    def __init__(self, model: FilePath | None = None, **settings: Unpack[Settings]) -> None:
        check_type("model", model, FilePath | None)
        self._native = _native.Engine(model, _convert.settings(settings))

    @property
    def name(self) -> str:
        """The name that the model was opened by."""
        return self._native.name

    @property
    def device(self) -> str:
        """The name of the GPU or the CPU that runs the model."""
        return self._native.device

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._native.max_context

    @overload
    def chat(self, messages: Conversation, **options: Unpack[ChatOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def chat(self, messages: Sequence[Conversation], **options: Unpack[ChatOptions]) -> list[Reply]: ...
    def chat(
        self, messages: Conversation | Sequence[Conversation], **options: Unpack[ChatOptions]
    ) -> Reply | list[Reply]:
        """Generate the next message of a conversation, or of each in a list.

        Args:
            messages: A user's message as a string, or a list of messages in the form of OpenAI's chat API. The `url` of
                an `image_url` part is a `data:` URL, a `pathlib.Path`, or the bytes of a file.
            options: Keywords such as `max_tokens`, `temperature`, `tools`, `schema` and `images`. See `ChatOptions`.
        """
        conversations, is_batch = _convert.conversations("messages", messages)
        replies = wait_for(self._native.chat(conversations, _convert.options("chat", options, ChatOptions)))
        return replies if is_batch else replies[0]

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Reply]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Unpack[Options]) -> Reply | list[Reply]:
        """Continue a prompt, or each in a list, without applying the chat template.

        Args:
            prompt: Text, or token ids, which are fed as they are.
            options: Keywords such as `max_tokens`, `temperature` and `schema`. See `Options`.
        """
        prompts, is_batch = _convert.batch("prompt", prompt, Prompt)
        replies = wait_for(self._native.generate(prompts, _convert.options("generate", options, Options)))
        return replies if is_batch else replies[0]

    def stream(
        self,
        prompt: Conversation | Prompt | Sequence[Conversation] | Sequence[Prompt],
        *,
        raw: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Start what `chat` does, and return an iterator over the pieces of the reply as they come.

        Args:
            prompt: What `chat` takes, or with `raw`, what `generate` takes. The pieces of a batch are interleaved.
            raw: Whether to do what `generate` does instead. Token ids imply it.
            options: The keywords of `chat`, or with `raw`, those of `generate`.
        """
        check_type("raw", raw, bool)
        if raw or has_type(prompt, Sequence[int] | Sequence[Sequence[int]]):
            prompts, _ = _convert.batch("prompt", prompt, Prompt)
            return Stream(self._native.generate(prompts, _convert.options("stream", options, Options)))
        conversations, _ = _convert.conversations("prompt", prompt)
        return Stream(self._native.chat(conversations, _convert.options("stream", options, ChatOptions)))

    @overload
    def score(self, prompt: Prompt, *, logprobs: int = 0) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompt: Sequence[Prompt], *, logprobs: int = 0) -> list[Score]: ...
    def score(self, prompt: Prompt | Sequence[Prompt], *, logprobs: int = 0) -> Score | list[Score]:
        """Give the log-probability of each token of a prompt, or of each prompt in a list.

        It is much faster for an engine that was made with `all_logits=True`.

        Args:
            prompt: Text, or token ids, as for `generate`.
            logprobs: How many of the likeliest tokens to report at each position too, up to 20.
        """
        prompts, is_batch = _convert.batch("prompt", prompt, Prompt)
        replies = wait_for(self._native.score(prompts, _convert.options("score", {"logprobs": logprobs}, Options)))
        scores = [Score(reply.prompt_ids, reply.logprobs, reply.top_logprobs) for reply in replies]
        return scores if is_batch else scores[0]

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, without the start token that `generate` may put before them."""
        check_type("text", text, str)
        return self._native.encode(text)

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of some tokens."""
        check_type("token_ids", token_ids, Sequence[int])
        return self._native.decode(token_ids)

    def close(self) -> None:
        """Free the model's memory now. Requests that have not ended raise `Error`, and so do later ones."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<dsc.Engine {self.name!r} on {self.device}>"
