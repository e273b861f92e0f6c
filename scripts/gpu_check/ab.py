"""The third run: each optimisation and each choice of flags against the default, in alternating rounds.

Each timing is a process of its own, so that a variant that faults takes no other with it. The models have few layers,
which keeps their upload short.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .bench import PHASES, bench
from .builds import MINIATURE, REAL, SMALL, V2_LITE, V41, Build, Sizes
from .job import Job
from .report import figure, table
from .step import Ended, Record, Run, Step
from .switches import SWITCHES

CHUNKS = (512, 4096)
DEFAULT = "default"
# The default is timed at both ends of a round. The difference between the two is the noise.
AGAIN = "default again"


def run(is_small: bool) -> Run:
    if is_small:
        sizes, models, rounds = replace(SMALL, batch=1), [MINIATURE], 2
    else:
        sizes, rounds = replace(REAL, batch=1, prompt_tokens=max(CHUNKS)), 3
        limits = f"--max-context {sizes.depth + sizes.prompt_tokens}"
        models = [replace(it, name=f"{it.name} for one sequence", flags=limits) for it in (V2_LITE.cut(9), V41)]
    steps = []
    for number in range(1, rounds + 1):
        for default in models:
            name = {label: f"ab {default.name}, {label}, round {number}" for label in (DEFAULT, AGAIN)}
            order = [(DEFAULT, default), *variants(default, is_small), (AGAIN, default)]
            # A card slows as it warms, so the order alternates and no variant always runs late.
            for label, build in order if number % 2 else reversed(order):
                action = partial(timing, default, label, build, sizes, number)
                step = Step(f"ab {default.name}, {label}, round {number}", action, 90, (build,), is_extra=number > 1)
                steps.append(replace(step, needs=tuple(name.values())))
    return Run("ab", steps, summarise=summarise)


def variants(default: Build, is_small: bool) -> list[tuple[str, Build]]:
    # Even a small pack turns every switch off, so that a name which dsc does not know fails in the tests.
    off = {"without any": ",".join(SWITCHES)} | {f"without {name}": name for name in SWITCHES if not is_small}
    flags = {f"chunks of {chunk}": f"--prefill-chunk {chunk}" for chunk in CHUNKS} | {"not invariant": "--no-invariant"}
    found = [(label, default.varied(label, without=names)) for label, names in off.items()]
    if is_small:
        return [*found, ("exact", default.varied("exact", "--exact"))]
    return found + [(label, default.varied(label, flag)) for label, flag in flags.items()]


def timing(default: Build, label: str, build: Build, sizes: Sizes, number: int, job: Job) -> str:
    if build != default and job.builds[build.name]["digest"] == job.builds[default.name]["digest"]:
        raise Ended("skipped", "its code is the default's")
    note = bench(build, sizes, job)
    job.record.data |= {"model": default.name, "variant": label, "round": number}
    return note


def summarise(records: Sequence[Record]) -> str:
    """Each variant's median speeds, and the median and range over the rounds of their ratio to the default's."""
    timings: dict[str, dict[str, dict[int, Record]]] = {}
    for record in records:
        if record.verdict == "ok" and record.data.get("variant") and record.data["decode_tokens_per_s"]:
            timings.setdefault(record.data["model"], {}).setdefault(record.data["variant"], {})
            timings[record.data["model"]][record.data["variant"]][record.data["round"]] = record
    tables = []
    for model, of_model in timings.items():
        rows = [[model, "rounds", *(f"{phase} {unit}" for phase in PHASES for unit in ("tokens/s", "over default"))]]
        for label, rounds in of_model.items():
            cells = [cell for phase in PHASES for cell in compared(phase, rounds, of_model.get(DEFAULT, {}))]
            rows.append([label, str(len(rounds)), *cells])
        tables.append("\n".join(table(rows)))
    return "\n\n".join(tables)


def compared(phase: str, rounds: dict[int, Record], default: dict[int, Record]) -> tuple[str, str]:
    key = f"{phase}_tokens_per_s"
    speed = figure(statistics.median(record.data[key] for record in rounds.values()))
    ratios = [record.data[key] / default[number].data[key] for number, record in rounds.items() if number in default]
    return speed, f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})" if ratios else "-"
