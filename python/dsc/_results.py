"""What the methods of `Engine` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self


class Function(TypedDict):
    """The tool that is called, and its arguments. They are meant to be JSON, but the model may err or be cut off."""

    name: str
    arguments: str


class ToolCall(TypedDict):
    """A model's request to run a tool, in the form that messages have it."""

    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Reply:
    """What a model has generated for one prompt.

    Attributes:
        content: The answer.
        reasoning: What the model wrote before it answered, if it thinks.
        tool_calls: The calls of tools, in their order.
        token_ids: The generated tokens, without an end token that ended the reply.
        text: All the text, with the markup of reasoning and tool calls in it.
        prompt_ids: The tokens of the prompt.
        finish_reason: "length" if `max_tokens` or the context cut the reply off. None if a stream has not ended.
        stop_string: The `stop` before which the reply ended, if any.
        seed: The seed that gives this reply again, unless it is greedy and needs none.
        cached_tokens: How many of the prompt's tokens the prefix cache had.
        logprobs: The log-probability of each of `token_ids`, if `logprobs` was given.
        top_logprobs: The likeliest ids and their log-probabilities at each of `token_ids`, best first.
    """

    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int] = field(repr=False)
    text: str = field(repr=False)
    prompt_ids: list[int] = field(repr=False)
    finish_reason: Literal["stop", "length"] | None
    stop_string: str | None = field(repr=False)
    seed: int | None
    cached_tokens: int = field(repr=False, compare=False)
    logprobs: list[float] = field(repr=False)
    top_logprobs: list[dict[int, float]] = field(repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to add to its conversation."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}

    def __str__(self) -> str:
        return self.content


@dataclass(frozen=True)
class Score:
    """How likely a model finds a text.

    Attributes:
        token_ids: The tokens of the text.
        logprobs: The natural logarithm of the probability of each token but the first, given those before it.
        top_logprobs: The likeliest ids and their log-probabilities at the same positions, best first.
    """

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] = field(repr=False)

    @property
    def total(self) -> float:
        """The sum of `logprobs`."""
        return sum(self.logprobs)


class Piece(str):
    """The text that one step has added to an answer, which may be none. It is a string with these attributes.

    Attributes:
        content: The same text, as a plain string.
        reasoning: The text that was added to the reasoning.
        token_ids: The token that was generated, unless it ended the reply.
        prompt_index: The place of the reply's prompt in its batch.
    """

    content: str
    reasoning: str
    token_ids: list[int]
    prompt_index: int


class Stream:
    """An iterator over the pieces of replies, from `Engine.stream`.

    The model runs on whether or not pieces are read. Dropping the stream, closing it, or leaving its `with` block
    cancels the rest and frees its memory.
    """

    def __init__(self, replies: _native.Replies) -> None:
        self._replies = replies

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        try:
            addition = self._replies.next_addition()
        except BaseException:
            # A traceback that is kept, as a notebook keeps the last, would keep the requests running.
            self.close()
            raise
        if addition is None:
            raise StopIteration
        index, token, reasoning, content = addition
        piece = Piece(content)
        piece.content, piece.reasoning, piece.prompt_index = content, reasoning, index
        piece.token_ids = [] if token is None else [token]
        return piece

    @property
    def replies(self) -> list[Reply]:
        """The reply to each prompt as far as its pieces have been read, with its tool calls."""
        return [as_reply(fields) for fields in self._replies.results()]

    @property
    def reply(self) -> Reply:
        """The first of `replies`."""
        return self.replies[0]

    def close(self) -> None:
        """Cancel the replies that have not ended."""
        self._replies.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def wait_for(replies: _native.Replies) -> list[Reply]:
    """Return `replies` once they are whole. If the wait is interrupted, they are cancelled."""
    with Stream(replies) as stream:
        replies.wait()
        return stream.replies


def as_reply(fields: dict[str, Any]) -> Reply:
    calls = [{"type": "function", "function": {"name": name, "arguments": text}} for name, text in fields["tool_calls"]]
    fields.update(tool_calls=calls, top_logprobs=[dict(top) for top in fields["top_logprobs"]])
    return Reply(**fields)
