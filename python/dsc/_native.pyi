"""The native module, whose code is in `../src`. Only the package uses it."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, final

__all__ = [
    "VERSION",
    "Engine",
    "Replies",
    "become_worker",
    "run_command",
    "set_package_folders",
    "set_worker_command",
]

VERSION: str

def run_command(arguments: Sequence[str]) -> int:
    """Run a command line, whose first word is the program's name, and return its exit status."""

def set_package_folders(folders: Sequence[str]) -> None:
    """Have NVRTC and NCCL looked for among the pip packages in these folders."""

def set_worker_command(program: str, arguments: Sequence[str]) -> None:
    """Name a command that calls `become_worker`."""

def become_worker() -> None:
    """Render templates and compile schemas for the parent process, and then exit."""

@final
class Engine:
    """A loaded model. `chat`, `generate` and `score` submit a batch, and return without waiting for it."""

    def __new__(cls, model: str | PathLike[str] | None, settings: Sequence[tuple[str, str]]) -> Engine: ...
    @property
    def name(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def max_context(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, token_ids: Sequence[int]) -> str: ...
    def chat(self, conversations: Sequence[str], keywords: dict[str, Any]) -> Replies: ...
    def generate(self, prompts: Sequence[str | Sequence[int]], keywords: dict[str, Any]) -> Replies: ...
    def score(self, prompts: Sequence[str | Sequence[int]], keywords: dict[str, Any]) -> Replies: ...
    def close(self) -> None: ...

@final
class Replies:
    """The replies to a batch. Dropping this cancels them."""

    def wait(self) -> None:
        """Read events until all replies have ended."""

    def next_addition(self) -> tuple[int, int | None, str, str] | None:
        """Wait for a reply's index, its next token, and the reasoning and content that this adds. None is the end."""

    def results(self) -> list[dict[str, Any]]:
        """Return the fields of each `Reply`, as far as events have been read."""

    def cancel(self) -> None: ...
