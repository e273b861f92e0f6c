"""Runs the commands of one step, logs them in its record, and ends them when its time is up."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .builds import Build
from .machine import DSC, HERE, Machine
from .step import Ended, Json, Record

# How long a command has to end by itself once it is told to.
GRACE_SECONDS = 5


class OutOfTime(Exception):
    """A command was still running at the deadline."""


@dataclass
class Job:
    machine: Machine
    # The pack's description of each build, by name.
    builds: Json
    # The data of the steps that have ended, by name.
    earlier: Mapping[str, Json]
    record: Record
    scratch: Path
    deadline: float
    process: "subprocess.Popen[str] | None" = None

    def run(self, command: Sequence[object], **variables: str) -> str:
        """Run a command, log its standard error, and give its standard output. If it fails, that is logged too."""
        words, left = [str(word) for word in command], self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        self.record.log.append("$ " + shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words]))
        # `timeout` also ends whatever the command has started, such as the dsc under a profiler.
        self.process = subprocess.Popen(
            ["timeout", f"--kill-after={GRACE_SECONDS}", f"{left + 0.001:.3f}", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env={**os.environ, "DSC_CACHE_DIR": str(self.scratch / "cache"), **variables},
        )
        output, errors = self.process.communicate()
        self.record.log += errors.splitlines()
        if self.process.returncode == 0:
            return output
        self.record.log += output.splitlines()
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        cause = next((line for line in errors.splitlines() if line.startswith("error: ")), "see its log")
        raise Ended("FAILED", f"status {self.process.returncode}, {cause}")

    def dsc(self, verb: str, build: Build, flags: str, *more: object, under: Sequence[str] = ()) -> str:
        """Run a command of dsc on an artifact, perhaps under some tool."""
        weights = ["--checkpoint", HERE / "cases" / build.model] if build.is_case else ["--random-weights"]
        variables = {"DSC_CUDA_WITHOUT": build.without} if build.without else {}
        return self.run([*under, DSC, verb, HERE / build.file, *weights, *flags.split(), *more], **variables)

    def dsc_json(self, verb: str, build: Build, flags: str, *more: object) -> Json:
        report: Json = json.loads(self.dsc(verb, build, flags, *more, "--json"))
        return report

    def dsc_under(self, tool: Sequence[str], refusals: Sequence[str], build: Build, prompt_tokens: int) -> str:
        """Have a tool watch a short reply. Skip the step if the tool's output has one of the `refusals`."""
        prompt = ",".join(str(20 + token) for token in range(prompt_tokens))
        try:
            return self.dsc("run", build, f"--max-tokens 3 --ignore-eos --json --prompt-ids {prompt}", under=tool)
        except Ended:
            refusal = next((line for line in self.record.log if any(words in line for words in refusals)), None)
            if refusal is None:
                raise
            raise Ended("skipped", f"the tool does not work here: {refusal.strip('= ')}") from None

    def stop(self) -> None:
        self.deadline = 0
        if self.process:
            self.process.terminate()
