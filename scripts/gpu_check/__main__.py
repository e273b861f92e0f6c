"""Takes dsc to a machine that has an NVIDIA GPU but no cargo or network, and tests and times it there."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import ab, correctness, profiling
from .machine import HERE, read_manifest
from .pack import pack
from .report import Report
from .runner import Runner, examine
from .step import Run

EVERY_CHIP = "cuda:sm_80,sm_86,sm_89,sm_90,sm_100,sm_120"

RUNS = {
    "correctness": "conformance, each kernel at real widths, repeated steps and compute-sanitizer",
    "profile": "the time of each launch, the card's ceilings, and a race against PyTorch and NVIDIA's libraries",
    "ab": "each optimisation turned off in turn, against the default",
}

STATUSES = "A run exits with 1 if a step failed or hung, and with 3 if its time ran out before some step had ended."


def pattern(text: str) -> "re.Pattern[str]":
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"`{text}` is not a regular expression: {error}") from None


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__, epilog=STATUSES)
    commands = parser.add_subparsers(dest="command", required=True)
    choosing = argparse.ArgumentParser(add_help=False)
    choosing.add_argument("--only", type=pattern, metavar="REGEX", help="only the steps or runs whose names match")
    choosing.add_argument("--list", action="store_true", help="print the names of the steps, and do nothing")
    running = argparse.ArgumentParser(add_help=False, parents=[choosing])
    running.add_argument("--seconds", type=int, default=560, metavar="N", help="the time in all (default: 560)")
    running.set_defaults(peer=[])

    packing = commands.add_parser("pack", parents=[choosing], help="pack dsc and compiled models; DSC names the binary")
    packing.add_argument("--target", default=EVERY_CHIP, help="as in cuda:sm_90; the A/B run needs a pack for one chip")
    packing.add_argument("--small", action="store_true", help="take one miniature model, which the simulator can run")
    packing.add_argument("--nvrtc", action="store_true", help="add NVRTC, for tuning on a machine that has none")
    packing.add_argument("file", nargs="?", type=Path, default=Path("gpu-check.tar.xz"))
    for name, purpose in RUNS.items():
        run = commands.add_parser(name, parents=[running], help=purpose, epilog=STATUSES)
        run.add_argument("folder", type=Path, help=f"where {name}.txt and {name}.jsonl are written")
        if name == "profile":
            run.add_argument("--peer", action="append", metavar="COMMAND", help="run another engine's benchmark too")
    every = commands.add_parser("run", parents=[running], help="all three, which share the time, into one report")
    every.add_argument("report", nargs="?", type=Path, default=Path("gpu-check-report.txt"))
    return parser.parse_args()


def chosen(arguments: argparse.Namespace, is_small: bool, peers: Sequence[str] = ()) -> list[Run]:
    """The runs that the command line asks for, with only the steps that it asks for and those that they need."""
    runs = []
    for run in (correctness.run(is_small), profiling.run(is_small, peers), ab.run(is_small)):
        is_whole = not arguments.only or arguments.only.fullmatch(run.name)
        named = [step for step in run.steps if is_whole or arguments.only.search(step.name)]
        wanted = {name for step in named for name in (step.name, *step.needs)}
        if wanted and arguments.command in (run.name, "pack", "run"):
            runs.append(replace(run, steps=[step for step in run.steps if step.name in wanted]))
    if not runs:
        raise SystemExit(f"error: no step has `{arguments.only.pattern}` in its name; --list prints the names")
    if arguments.list:
        print("\n".join(step.name for run in runs for step in run.steps))
        sys.exit()
    return runs


def make_pack(arguments: argparse.Namespace) -> int:
    runs = chosen(arguments, arguments.small)
    if not re.fullmatch(r"cuda:sm_\d+", arguments.target) and not arguments.only:
        print("leaving out the A/B run's many variants; name one chip with --target to have them", file=sys.stderr)
        runs = [run for run in runs if run.name != "ab"]
    builds = {build.name: build for run in runs for step in run.steps for build in step.builds}
    pack(list(builds.values()), arguments.target, arguments.small, arguments.nvrtc, arguments.file)
    return 0


def take_runs(arguments: argparse.Namespace) -> int:
    deadline, manifest = time.monotonic() + arguments.seconds, read_manifest()
    runs = chosen(arguments, manifest["is_small"], arguments.peer)
    if (HERE / "nvrtc").is_dir():
        os.environ["DSC_NVRTC"] = str(HERE / "nvrtc")
    if arguments.command == "run":
        report = Report(arguments.report, None)
    else:
        report = Report(arguments.folder / f"{arguments.command}.txt", arguments.folder / f"{arguments.command}.jsonl")
    if machine := examine(report):
        for taken, run in enumerate(runs):
            report.summaries.append(run.summarise)
            share = (deadline - time.monotonic()) / (len(runs) - taken)
            Runner(machine, manifest["builds"], report, time.monotonic() + share).take_all(run)
    print(f"\n{report.conclusion()}\nwrote {report.text}")
    return report.status()


def main() -> int:
    arguments = parse()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Each build sets this variable for itself, so the caller's value must not apply.
    os.environ.pop("DSC_CUDA_WITHOUT", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return make_pack(arguments) if arguments.command == "pack" else take_runs(arguments)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


sys.exit(main())
