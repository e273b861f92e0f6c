"""Schedules the steps of a run within its time and the GPU's memory."""

import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .job import Job, OutOfTime
from .machine import DSC, Machine
from .report import Report
from .step import Ended, Json, Record, Run, Step

# The GPU memory that a process takes besides its plan: the context, modules and graphs.
PROCESS_BYTES = 800_000_000


def examine(report: Report) -> Machine | None:
    """Put the machine's description in the report. Give the machine if it has a GPU."""
    record = Record("machine")
    try:
        machine = Machine(json.loads(subprocess.check_output([DSC, "doctor", "--json"], timeout=60)))
        for command in ([str(DSC), "--version"], [str(DSC), "doctor"], ["nvidia-smi"], ["free", "-g"]):
            if shutil.which(command[0]):
                done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=False)
                record.log += (done.stdout + done.stderr).splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        report.add(Record("machine", "FAILED", str(error)))
        return None
    record.data = machine.doctor
    if not machine.devices:
        record.verdict, record.note = "FAILED", machine.doctor["driver"]["problem"]
    else:
        kind = "a simulator, not hardware" if machine.is_simulated else "hardware"
        record.note = f"{machine.devices[0]['name']}, which is {kind}"
    report.add(record)
    return machine if machine.devices else None


class Runner:
    def __init__(self, machine: Machine, builds: Json, report: Report, deadline: float) -> None:
        self.machine, self.builds, self.report, self.deadline = machine, builds, report, deadline
        self.free_bytes: int = machine.devices[0]["free_bytes"]
        self.taken_bytes = 0
        self.memory_freed = threading.Condition()
        self.jobs: list[Job] = []
        self.earlier: dict[str, Json] = {}

    def take_all(self, run: Run) -> None:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if run.is_parallel else 1) as workers:
            try:
                list(workers.map(self.take, run.steps))
            finally:
                # An interrupted run must leave nothing on the GPU.
                self.deadline = 0
                for job in self.jobs:
                    job.stop()

    def take(self, step: Step) -> None:
        record = Record(step.name)
        try:
            needed = self.bytes_for(step)
            with self.memory_freed:
                self.memory_freed.wait_for(lambda: self.taken_bytes + needed <= self.free_bytes)
                self.taken_bytes += needed
            try:
                record.note = self.act(step, record)
            finally:
                with self.memory_freed:
                    self.taken_bytes -= needed
                    self.memory_freed.notify_all()
            self.earlier[step.name] = record.data
        except Ended as ending:
            record.verdict, record.note = ending.verdict, ending.note
        except (OSError, ValueError, LookupError) as error:
            # One step's unreadable output should not cost the time of all the others.
            record.verdict, record.note = "FAILED", repr(error)
            record.log += traceback.format_exc().splitlines()
        self.report.add(record)

    def bytes_for(self, step: Step) -> int:
        for build in step.builds:
            if build.name not in self.builds:
                raise Ended("skipped", f"the pack was made without {build.name}")
        planned = [self.builds[build.name]["device_bytes"] for build in step.builds]
        needed: int = max([step.device_bytes, *planned]) + PROCESS_BYTES
        if needed > self.free_bytes:
            raise Ended("skipped", f"it needs {needed / 1e9:.1f} GB, and the GPU has {self.free_bytes / 1e9:.1f} free")
        return needed

    def act(self, step: Step, record: Record) -> str:
        start = time.monotonic()
        deadline = min(start + step.seconds, self.deadline)
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(self.machine, self.builds, self.earlier, record, Path(scratch), deadline)
            self.jobs.append(job)
            try:
                return step.action(job)
            except OutOfTime:
                if deadline < self.deadline:
                    raise Ended("TIMEOUT", f"it did not end in {step.seconds} s") from None
                raise Ended("skipped" if step.is_extra else "unfinished", "the run's time is up") from None
            finally:
                record.seconds = round(time.monotonic() - start, 2)
