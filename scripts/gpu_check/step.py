"""What a run is made of: steps, the ways in which one can end, and the record that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .builds import Build

if TYPE_CHECKING:
    from .job import Job

Json = dict[str, Any]
Verdict = Literal["ok", "skipped", "unfinished", "FAILED", "TIMEOUT"]


class Ended(Exception):
    """Ends a step with a verdict other than `ok`."""

    def __init__(self, verdict: Verdict, note: str) -> None:
        super().__init__(note)
        self.verdict, self.note = verdict, note


@dataclass(frozen=True)
class Step:
    name: str
    # The function that does the work, and gives a few words on the result.
    action: Callable[["Job"], str]
    # After so many seconds, the step is taken to hang.
    seconds: int
    builds: tuple[Build, ...] = ()
    # The GPU memory that the step needs, if it runs no build.
    device_bytes: int = 0
    # The names of the steps without which it means nothing.
    needs: tuple[str, ...] = ()
    # Whether the run is complete without it, so that it is merely skipped when time runs out.
    is_extra: bool = False


@dataclass
class Record:
    step: str
    verdict: Verdict = "ok"
    note: str = ""
    seconds: float = 0.0
    data: Json = field(default_factory=dict)
    log: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    name: str
    steps: Sequence[Step]
    # Steps that are timed need the GPU to themselves.
    is_parallel: bool = False
    # The function that makes a table of the records so far.
    summarise: Callable[[Sequence[Record]], str] = lambda _: ""
