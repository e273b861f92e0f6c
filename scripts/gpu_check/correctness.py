"""The first run: conformance, each kernel against the interpreter at real widths, invariance, and searches for races."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from . import conformance
from .builds import EVERY_KERNEL, MINIATURE, SMOLLM2, V2_LITE, V2_LITE_Q4, V3, V41, Build, case
from .job import Job
from .machine import DSC
from .step import Ended, Run, Step

# Each of these is checked in its first layers alone. `pack` makes sure that those have all of its kernels.
STAND_INS = {whole: whole.cut(EVERY_KERNEL) for whole in (V2_LITE, V2_LITE_Q4, V3)}

# Without invariance the compiler may choose kernels that it otherwise may not. Between them these have wgmma on BF16,
# FP8 and FP4 weights, and `pack` makes sure that each has some.
FREE_V2_LITE, FREE_V41 = (build.varied("not invariant", "--no-invariant") for build in (STAND_INS[V2_LITE], V41))

# From this depth on, several blocks share a selection of V4.1, and every part of split-KV attention has work.
DEEP = 4200

# A small vocabulary keeps the logits of a long prompt small.
VOCABULARY = 4096

EXPORTED = ("hc_norm", "attention", "moe")

SANITIZER_REFUSALS = ("Device not supported",)


def run(is_small: bool) -> Run:
    if is_small:
        checked = deep = sanitized = [MINIATURE]
        depth, chunk, repeats, prompt_tokens = 9, 2, 2, 3
        invariant, chunks = [MINIATURE.varied("all logits", "--all-logits")], [2, 1]
    else:
        deep = [V41, FREE_V41, STAND_INS[V2_LITE], FREE_V2_LITE]
        checked = [*deep, STAND_INS[V2_LITE_Q4], STAND_INS[V3], SMOLLM2]
        # Exact numerics would not reach the fastest kernels.
        miniatures = [case("v41-engram", "").varied("default"), case("v2-lite", "--weights q4").varied("q4")]
        sanitized = [STAND_INS[V2_LITE], FREE_V2_LITE, *miniatures]
        # A short chunk spares the interpreter. The prompt has enough rows for wgmma, and does not fill its last tile.
        depth, chunk, repeats, prompt_tokens = DEEP, 128, 500, 67
        invariant = [with_all_logits(build) for build in (STAND_INS[V2_LITE], STAND_INS[V2_LITE_Q4], V41)]
        chunks = [2048, 100, 7, 1]
    steps = conformance.steps(is_small)
    for builds, suffix, flags in ((checked, "", ""), (deep, ", deep", f"--depth {depth} --prefill-chunk {chunk}")):
        steps += [Step(f"check {build.name}{suffix}", partial(check, build, flags), 540, (build,)) for build in builds]
    for build in checked:
        steps.append(Step(f"repeat {build.name}", partial(repeat, build, repeats, depth), 400, (build,)))
    for build in invariant:
        steps.append(Step(f"invariance {build.name}", partial(invariance, build, depth, chunks), 200, (build,)))
    for tool in ("memcheck", "racecheck", "synccheck"):
        for build in sanitized:
            steps.append(Step(f"{tool} {build.name}", partial(sanitize, tool, build, prompt_tokens), 400, (build,)))
    steps += [] if is_small else [Step(f"export {block}", partial(export, block), 120) for block in EXPORTED]
    return Run("correctness", steps, is_parallel=True)


def with_all_logits(build: Build) -> Build:
    varied = build.varied("all logits", "--all-logits --prefill-chunk 2048")
    return replace(varied, keys=(*build.keys, ("vocab_size", VOCABULARY)))


def check(build: Build, flags: str, job: Job) -> str:
    job.record.data = job.dsc_json("check", build, flags)
    kernels = {report["kernel"] for report in job.record.data["kernels"]}
    return f"{len(kernels)} kernels ran, and agree with the interpreter"


def repeat(build: Build, repeats: int, depth: int, job: Job) -> str:
    job.record.data = job.dsc_json("check", build, f"--repeat {repeats} --depth {depth}")
    return f"the same bits in {repeats} steps of each of {len(job.record.data['steps'])} plans"


def invariance(build: Build, tokens: int, chunks: Sequence[int], job: Job) -> str:
    """Compare the bits of large steps, which take `wgmma`, and of small ones. Only hardware can show that they agree."""
    prompt, file = ",".join(str(20 + token * token % 97) for token in range(tokens)), job.scratch / "logits"
    for chunk in chunks:
        job.dsc("run", build, f"--max-tokens 1 --json --prompt-ids {prompt} --prefill-chunk {chunk} --logits-out", file)
        job.record.data[f"chunks of {chunk}"] = hashlib.sha256(file.read_bytes()).hexdigest()
    if len(set(job.record.data.values())) > 1:
        raise Ended("FAILED", f"the logits depend on the chunk: {job.record.data}")
    return f"the same bits for {tokens} tokens in chunks of {', '.join(map(str, chunks))}"


def export(block: str, job: Job) -> str:
    """Have PyTorch run a block of V4.1 with no dsc, which the simulator cannot stand in for."""
    if not find_spec("torch") or job.machine.is_simulated:
        raise Ended("skipped", "it needs PyTorch and a GPU")
    folder = job.scratch / block
    job.run([DSC, "export", "deepseek-v4.1-flash", "--target", "cuda", "--block", block, "-o", folder])
    job.record.log += job.run([sys.executable, folder / "run.py"]).splitlines()
    return "it gives its stored results"


def sanitize(tool: str, build: Build, prompt_tokens: int, job: Job) -> str:
    sanitizer = [job.machine.tool("compute-sanitizer", "COMPUTE_SANITIZER"), "--tool", tool, "--error-exitcode", "1"]
    job.record.log += job.dsc_under(sanitizer, SANITIZER_REFUSALS, build, prompt_tokens).splitlines()
    return "no error"
