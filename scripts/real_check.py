#!/usr/bin/env python3
"""Try dsc on a real checkpoint, and write one report to send to its authors.

Flags after DIR go to every dsc command that takes a model. DSC names the binary; by default it is this
checkout's release build, or else the one on the path. The exit status is 1 if a step failed.
"""

import argparse
import array
import heapq
import itertools
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
HEADING = "dsc real-check report"
PROBE_IDS = "5,100,200,300,400"
TOP = 5
PROMPT_TOKENS = 8192
REPLY_TOKENS = 128
QUESTIONS = "What is the capital of France?\nAnd which river runs through it?\n"
PASSAGE = (
    "The lighthouse keeper climbed ninety-four steps each evening, trimmed the wick, and noted the weather in a green "
    "book. Ships from Bergen passed on Tuesdays, carrying timber and salted cod. "
)
GREEDY = ("--temperature", "0")


class Failed(Exception):
    """A step did not give what it should."""


class Skipped(Exception):
    """A step cannot be tried here."""


class Trial:
    """The steps, and the text that they leave."""

    def __init__(self, dsc: str, checkpoint: Path, flags: Sequence[str], scratch: Path) -> None:
        self.binary, self.checkpoint, self.flags, self.scratch = dsc, checkpoint, flags, scratch
        self.details: list[str] = []
        self.logits: Sequence[float] = ()

    def execute(self, command: Sequence[str], typed: str = "", *, keeps_output: bool = True) -> str:
        self.details.append("$ " + shlex.join(word if len(word) < 500 else word[:40] + "..." for word in command))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "NO_COLOR": "1"}
        done = subprocess.run(
            command, input=typed, capture_output=True, encoding="utf-8", errors="replace", env=environment, check=False
        )
        self.details += filter(None, [done.stderr.rstrip(), done.stdout.rstrip() if keeps_output else ""])
        if done.returncode == -signal.SIGKILL:
            raise Failed("killed, perhaps for want of memory")
        if done.returncode != 0:
            raise Failed(f"status {done.returncode}")
        return done.stdout

    def dsc(self, command: str, *flags: str, typed: str = "", keeps_output: bool = True) -> str:
        # The user's flags come last, and so override these.
        words = [self.binary, command, str(self.checkpoint), *flags, *self.flags]
        return self.execute(words, typed, keeps_output=keeps_output)

    def machine(self) -> None:
        self.execute([self.binary, "--version"])
        self.execute([self.binary, "doctor"])
        self.dsc("plan", "--json")

    def top_tokens(self) -> None:
        file = self.scratch / "logits.safetensors"
        self.dsc("run", "--prompt-ids", PROBE_IDS, "--max-tokens", "1", *GREEDY, "--logits-out", str(file))
        self.logits = last_logits(file)
        self.details.append(side_by_side({"dsc": self.logits}))
        if not all(map(math.isfinite, self.logits)):
            raise Failed("some logits are not finite")

    def against_transformers(self) -> None:
        if not (find_spec("torch") and find_spec("transformers")):
            raise Skipped("it or PyTorch is not installed")
        file = self.scratch / "reference.json"
        # It runs in a process of its own, so that running out of memory ends only this step.
        self.execute([sys.executable, str(HERE / "transformers_logits.py"), str(self.checkpoint), PROBE_IDS, str(file)])
        reference: list[float] | str = json.loads(file.read_text(encoding="utf-8"))
        if isinstance(reference, str):
            raise Skipped(reference)
        self.details.append(side_by_side({"dsc": self.logits, "transformers": reference}))
        if len(reference) != len(self.logits):
            raise Failed(f"dsc gave {len(self.logits)} logits and transformers {len(reference)}")
        difference = max(abs(ours - theirs) for ours, theirs in zip(self.logits, reference))
        self.details.append(f"largest difference in any logit: {difference:.4f}")
        # Rounding to 16 bits may reorder close tokens, but should not push the best one out of the top few.
        ours, theirs = best(self.logits), best(reference)
        if ours[0] not in theirs or theirs[0] not in ours:
            raise Failed(f"the best token of one is not among the other's best {TOP}")

    def chat(self) -> None:
        self.details.append(QUESTIONS.rstrip())
        self.dsc("chat", "--no-history", "--max-tokens", "256", *GREEDY, typed=QUESTIONS)

    def check(self) -> None:
        self.dsc("check")

    def long_run(self) -> None:
        """A passage is repeated to fill the prompt, so a sound model goes on repeating it."""
        encoded = self.dsc("run", "--raw", "--prompt", PASSAGE, "--max-tokens", "0", "--json", keeps_output=False)
        # The first id may be one that starts a text.
        first, *passage = json.loads(encoded)["prompt_ids"]
        repeated = itertools.cycle(passage)
        prompt = ",".join(map(str, [first, *itertools.islice(repeated, PROMPT_TOKENS - 1)]))
        sizes = ("--max-tokens", str(REPLY_TOKENS), "--max-context", str(PROMPT_TOKENS + REPLY_TOKENS))
        output = self.dsc("run", "--prompt-ids", prompt, *sizes, *GREEDY, "--ignore-eos", "--json", keeps_output=False)
        reply = json.loads(output)
        tokens = reply["token_ids"]
        following = sum(token == expected for token, expected in zip(tokens, repeated))
        self.details += [reply["text"], f"{following} of {len(tokens)} tokens go on repeating the passage"]
        if len(tokens) != REPLY_TOKENS:
            raise Failed(f"the reply has {len(tokens)} tokens")


def last_logits(file: Path) -> Sequence[float]:
    """The last row of the only tensor in a file of `--logits-out`."""
    contents = file.read_bytes()
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    return array.array("f", contents[-4 * header["logits"]["shape"][1] :])


def best(logits: Sequence[float]) -> list[int]:
    return heapq.nlargest(TOP, range(len(logits)), key=logits.__getitem__)


def side_by_side(engines: dict[str, Sequence[float]]) -> str:
    """Each engine's best ids and their logits."""
    columns = [[name, *(f"{token} {logits[token]:9.4f}" for token in best(logits))] for name, logits in engines.items()]
    return "\n".join("".join(f"{cell:>20}" for cell in row) for row in itertools.zip_longest(*columns, fillvalue=""))


def attempt(name: str, step: Callable[[], None]) -> str:
    """Run a step, and give its line of the summary."""
    start = time.monotonic()
    try:
        step()
    except Skipped as reason:
        return f"skipped  {name}: {reason}"
    # The other exceptions come from a file or an output that is not what dsc promises.
    except (Failed, OSError, ValueError, KeyError) as cause:
        return f"FAILED   {name}: {cause}"
    return f"ok       {name} ({time.monotonic() - start:.0f} s)"


def is_replaceable(report: Path) -> bool:
    if not report.is_file():
        return not report.exists()
    with report.open("rb") as file:
        return file.read(len(HEADING)) in (b"", HEADING.encode())


def main() -> int:
    parser = argparse.ArgumentParser(prog="real-check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default="real-check-report.txt", help="default: %(default)s")
    parser.add_argument("checkpoint", metavar="DIR", type=Path, help="a folder with config.json and the weights")
    parser.add_argument("flags", metavar="FLAGS", nargs=argparse.REMAINDER, default=[], help="such as --weights q4")
    args = parser.parse_args()
    named = os.environ.get("DSC")
    dsc = shutil.which(named or str(HERE.parent / "target/release/dsc")) or shutil.which(named or "dsc")
    if not dsc:
        parser.error(f"cannot find {named or 'dsc'}; run `cargo build --release`, or set DSC to the binary")
    if not (args.checkpoint / "config.json").is_file():
        parser.error(f"{args.checkpoint} is not a folder with a config.json")
    if not is_replaceable(args.report):
        parser.error(f"{args.report} exists and is not a report; name another file with --report")

    summary: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(dsc, args.checkpoint, args.flags, Path(scratch))
        steps = {
            "machine and plan": trial.machine,
            "top tokens": trial.top_tokens,
            "transformers": trial.against_transformers,
            "chat": trial.chat,
            "check": trial.check,
            f"{PROMPT_TOKENS} to {REPLY_TOKENS} tokens": trial.long_run,
        }
        for name, step in steps.items():
            trial.details.append(f"\n== {name}")
            summary.append(attempt(name, step))
            print(summary[-1], flush=True)
            # The report is written after every step, so that a run that is killed still leaves one.
            args.report.write_text("\n".join([HEADING, "", *summary, *trial.details, ""]), encoding="utf-8")
    print(f"wrote {args.report}")
    return int(any(line.startswith("FAILED") for line in summary))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
