"""The second run: the time of each launch against the card's ceilings, and a race against NVIDIA's libraries."""

import csv
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from .bench import bench
from .builds import (
    EVERY_KERNEL,
    MINIATURE,
    MINIATURE_MIXED,
    REAL,
    SMALL,
    SMOLLM2,
    V2_LITE,
    V2_LITE_Q4,
    V41,
    Build,
    Sizes,
)
from .job import Job
from .machine import DSC, HERE
from .report import figure, table
from .step import Ended, Run, Step

NCU_METRICS = {
    "gpu__time_duration.sum": "time",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "DRAM",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "SM",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy",
    "smsp__issue_active.avg.pct_of_peak_sustained_active": "issue slots",
    "lts__t_sector_hit_rate.pct": "L2 hits",
}
NCU_REFUSALS = ("ERR_NVGPUCTRPERM", "Failed to initialize the profiler", "Profiling is not supported")


def run(is_small: bool, peers: Sequence[str] = ()) -> Run:
    """The steps of this run. `peers` are the user's own commands, which time some other engine."""
    sizes = SMALL if is_small else REAL
    if is_small:
        timed, counted, least, mixed = [MINIATURE], MINIATURE, MINIATURE, MINIATURE_MIXED
    else:
        timed, counted = [V2_LITE, V41, V2_LITE_Q4], V2_LITE.cut(EVERY_KERNEL)
        # The server and the tuner make up all their random weights, which would take too long for a larger model.
        least, mixed = SMOLLM2, V2_LITE_Q4.varied("on the host", "--experts host")

    def benches(build: Build, depths: Sequence[int], batches: Sequence[int]) -> list[Step]:
        points = [replace(sizes, depth=depth, batch=batch) for batch in batches for depth in depths]
        return [
            Step(f"bench {build.name}, depth {at.depth}, batch {at.batch}", partial(bench, build, at), 120, (build,))
            for at in points
        ]

    def of_pytorch(name: str, gigabytes: int, script: str, *arguments: object) -> Step:
        return Step(name, partial(pytorch, script, arguments), 200, device_bytes=0 if is_small else gigabytes * 10**9)

    decode = ("decode", sizes.depth, sizes.gen_tokens)
    steps = [of_pytorch("ceilings", 6, "ceilings")]
    steps += [step for build in timed for step in benches(build, (0, sizes.depth), (1, sizes.batch))]
    for share in ("0", "0.25", "1"):
        action = partial(bench, mixed, replace(sizes, depth=0, batch=1), more=f"--expert-cache {share}")
        steps.append(Step(f"bench {mixed.name}, cache {share}", action, 120, (mixed,)))
    steps += [of_pytorch("peer libraries", 8, "libraries", sizes.depth), of_pytorch("peer decode", 35, *decode)]
    steps += [Step(f"peer {number}", partial(own_peer, line), 120) for number, line in enumerate(peers, 1)]
    steps += [] if least in timed else benches(least, (0,), (1, sizes.batch))
    steps.append(Step(f"serve {least.name}", partial(serve, least, sizes), 90, (least,)))
    steps.append(Step(f"ncu {counted.name}", partial(ncu, counted, sizes), 150, (counted,)))
    steps.append(of_pytorch("peer decode, compiled", 35, *decode, "--compile"))
    steps.append(Step(f"tune {least.name}", partial(tune, least, 1 if is_small else 45), 150, (least,), is_extra=True))
    return Run("profile", steps)


def pytorch(script: str, arguments: Sequence[object], job: Job) -> str:
    """Run one of `peers`. Beside a simulator it is rehearsed on the CPU, at small sizes and with no figures."""
    if not (find_spec("torch") and find_spec("triton")):
        raise Ended("skipped", "PyTorch and Triton are not both installed")
    variables = {"TRITON_INTERPRET": "1"} if job.machine.is_simulated else {}
    output = job.run([sys.executable, "-m", f"gpu_check.peers.{script}", *arguments], **variables)
    results = job.record.data = {result.pop("name"): result for result in map(json.loads, output.splitlines())}
    scales = {"seconds": 1e6, "bytes_per_s": 1e-9, "operations_per_s": 1e-12, "tokens_per_s": 1}
    rows = [[name, *(figure(it.get(key), scale, 2) for key, scale in scales.items())] for name, it in results.items()]
    job.record.log += table([["", "us", "GB/s", "TFLOP/s", "tokens/s"], *rows])
    problems = [f"{name} did not run: {result['problem']}" for name, result in results.items() if "problem" in result]
    job.record.log += problems
    if len(problems) == len(results):
        raise Ended("FAILED", "nothing ran")
    ran = f"{len(results) - len(problems)} of {len(results)} ran"
    if job.machine.is_simulated:
        return f"{ran} on the CPU; no speed is given beside a simulator"
    speeds = [f"{it['tokens_per_s']:.1f} tokens/s at {name}" for name, it in results.items() if "tokens_per_s" in it]
    return ", ".join(speeds) or ran


def own_peer(line: str, job: Job) -> str:
    job.record.log += job.run(["sh", "-c", line]).splitlines()
    return line


def serve(build: Build, sizes: Sizes, job: Job) -> str:
    # A server needs a tokenizer, and with random weights any will do.
    model = [HERE / build.file, "--random-weights", "--checkpoint", HERE / "tokenizer"]
    command = [sys.executable, "-m", "gpu_check.clients", sizes.batch, sizes.gen_tokens, *model]
    one, all_at_once = json.loads(job.run(command, DSC=str(DSC)))
    if job.machine.is_simulated:
        return f"it answered 1 and {sizes.batch} clients; no speed is given for a simulator"
    job.record.data = {"one_client_tokens_per_s": one, "all_clients_tokens_per_s": all_at_once}
    return f"{one:.1f} tokens/s for one client, {all_at_once:.1f} for {sizes.batch}"


def ncu(build: Build, sizes: Sizes, job: Job) -> str:
    # The kernel id picks the first launch of each entry point. The card's clocks are not ours to change.
    options = f"--clock-control none --kernel-id :::1 --csv --page raw --metrics {','.join(NCU_METRICS)}"
    output = job.dsc_under([job.machine.tool("ncu", "NCU"), *options.split()], NCU_REFUSALS, build, sizes.prompt_tokens)
    # The table comes among the lines of dsc and of ncu itself. Its first row has the units.
    rows = list(csv.DictReader(line for line in output.splitlines() if line.startswith('"')))
    if len(rows) < 2:
        job.record.log += output.splitlines()
        raise Ended("FAILED", "ncu profiled no launch")
    columns = {"Kernel Name": "entry point", "Grid Size": "grid", **NCU_METRICS}
    job.record.data = {"units": rows[0], "launches": rows[1:]}
    job.record.log += table([list(columns.values()), *([row.get(key, "-") for key in columns] for row in rows)])
    return f"counters of {len(rows) - 1} entry points"


def tune(build: Build, seconds: int, job: Job) -> str:
    if not job.machine.has("nvrtc"):
        raise Ended("skipped", "there is no usable NVRTC")
    file = job.scratch / "sweep.csv"
    job.record.data = job.dsc_json("tune", build, f"--budget {seconds} --sweep-out", file)
    sweep = file.read_text(encoding="utf-8").splitlines()
    job.record.log += sweep
    if any(line.endswith(",wrong") for line in sweep):
        raise Ended("FAILED", "a candidate gave wrong results")
    if len(sweep) < 2:
        raise Ended("skipped", f"it tried no candidate in {seconds} s")
    return f"it tried {len(sweep) - 1} candidates"
