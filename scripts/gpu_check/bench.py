"""Runs `dsc bench`, and lays out the time of each launch."""

from .builds import Build, Sizes
from .job import Job
from .report import figure, table
from .step import Json

PHASES = ("prefill", "decode")


def bench(build: Build, sizes: Sizes, job: Job, more: str = "") -> str:
    flags = f"{more} --depth {sizes.depth} --batch {sizes.batch} --prompt-tokens {sizes.prompt_tokens}"
    report = job.record.data = job.dsc_json("bench", build, f"{flags} --gen-tokens {sizes.gen_tokens} --profile")
    for phase in PHASES:
        job.record.log += ["", *launches(phase, report["profile"][phase], job.earlier.get("ceilings", {}))]
    speeds = ", ".join(f"{phase} {figure(report[f'{phase}_tokens_per_s'])}" for phase in PHASES)
    cache = report["experts"]["cached"]
    hits = f", {cache['hits'] / cache['choices']:.0%} of experts cached" if cache and cache["choices"] else ""
    return str(report["note"] or f"{speeds} tokens/s{hits}")


def launches(phase: str, profile: list[Json], ceilings: Json) -> list[str]:
    """A row for each kind of launch. A simulator gives no times, and then only the calls are filled in."""
    total = sum(launch["seconds"] or 0 for launch in profile)
    bandwidth, peak = ceilings.get("copy", {}).get("bytes_per_s"), ceilings.get("matmul", {}).get("operations_per_s")
    rows = [["", "calls", "us each", "% of time", "GB/s", "TFLOP/s", "% of ceiling"]]
    for launch in profile:
        cells = ["-"] * 5
        if seconds := launch["seconds"]:
            read, computed = launch["bytes"] / seconds, launch["operations"] / seconds
            share = max(read / bandwidth, computed / peak) if bandwidth and peak else None
            cells = [figure(seconds / launch["calls"], 1e6), figure(seconds / total, 100)]
            cells += [figure(read, 1e-9, 0), figure(computed, 1e-12), figure(share, 100, 0)]
        rows.append(["", str(launch["calls"]), *cells])
    # The names come last, as some are longer than a line.
    names = [f"launch of {phase}", *(launch["kernel"] for launch in profile)]
    return [f"{row}  {name}" for row, name in zip(table(rows), names)]
