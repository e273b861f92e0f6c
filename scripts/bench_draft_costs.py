"""Time a draft and a verifying step of DeepSeek's models at their real widths, and predict what drafting gains.

Usage: bench_draft_costs.py v3|v4.1 [flags for dsc bench]

Neither model fits a small machine, so two parts of it are timed with random weights, in up to 13 GB:
one layer with all its experts and next to no vocabulary, and a stub with the real head and drafter but few layers and
experts. The whole model is taken to be the stub and a layer for each that the stub lacks.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from local_server import DSC

FAMILIES = Path(__file__).parent.parent / "models/src/families"
TOKENS = 32
SMALL_VOCABULARY = 512

# A layer alone has no drafter, so this model gives it guesses to verify.
GUESSER = f"""
[architecture]
model_type = "llama"
vocab_size = {SMALL_VOCABULARY}
hidden_size = 64
intermediate_size = 64
num_hidden_layers = 1
num_attention_heads = 1
"""


@dataclass
class Subject:
    description: str
    # The keys that cut the model down to one layer, and to the stub. A key whose value is None is removed.
    layer: dict[str, object]
    stub: dict[str, object]
    # The number of layers that the stub lacks.
    further_layers: int
    # The published acceptance lengths, by the number of guesses.
    published: dict[int, list[float]]


def only_windows(layers: int) -> dict[str, object]:
    """The keys of a V4.1 with so many layers, none of which has long-range entries or an Engram table."""
    lists: dict[str, object] = {f"{kind}_layer_ids": [] for kind in ("kv_source", "index_source", "engram")}
    return lists | {"num_hidden_layers": layers, "compress_ratios": [0] * layers, "candidate_source_layer_id": None}


V3_LAYER: dict[str, object] = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
SUBJECTS = {
    "v3": Subject(
        "deepseek_v3/deepseek-v3.toml", V3_LAYER, V3_LAYER | {"n_routed_experts": 32}, 60, {1: [1.85], 3: [2.94]}
    ),
    "v4.1": Subject(
        "deepseek_v41/deepseek-v4.1-flash.toml",
        only_windows(1),
        only_windows(3) | {"n_routed_experts": 32, "dspark_target_layer_ids": [0, 1, 2]},
        37,
        {5: [2.82, 3.51]},
    ),
}


def with_keys(description: str, keys: dict[str, object]) -> str:
    """The architecture of a built-in description, with other values for some of its keys."""
    text = description[description.index("[architecture]") :]
    for key, value in keys.items():
        line = "" if value is None else f"{key} = {json.dumps(value)}"
        text, count = re.subn(rf"^{key} = (\[[^]]*\]|.*)", line, text, flags=re.MULTILINE)
        if count != 1:
            sys.exit(f"error: the description has `{key}` {count} times")
    return text


def milliseconds(model: Path, flags: list[str]) -> tuple[float, float]:
    """The time of a draft and of the model's own step."""
    sizes = f"--max-context 256 --prompt-tokens 0 --gen-tokens {TOKENS} --repeat 1"
    command = [str(DSC), "bench", str(model), "--random-weights", "--json", *sizes.split(), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    report = json.loads(done.stdout)
    if report["draft"] is None:
        return 0.0, 1e3 / report["decode_tokens_per_s"]
    return 1e3 * report["draft"]["draft_seconds"], 1e3 * report["draft"]["verify_seconds"]


def main(subject: Subject, flags: list[str], folder: Path) -> None:
    description = (FAMILIES / subject.description).read_text()
    layer, stub, guesser = (folder / f"{name}.toml" for name in ("layer", "stub", "guesser"))
    layer.write_text(with_keys(description, subject.layer | {"vocab_size": SMALL_VOCABULARY}))
    stub.write_text(with_keys(description, subject.stub))
    guesser.write_text(GUESSER)

    print(f"{'guesses':8}{'draft, ms':>12}{'layer':>12}{'stub':>12}{'whole':>12}  predicted speed-up")
    plain = 0.0
    for guesses in (0, *subject.published):
        count, lengths = ["--draft-tokens", str(guesses)], subject.published.get(guesses, [])
        _, of_layer = milliseconds(layer, flags + ([*count, "--draft-model", str(guesser)] if guesses else []))
        draft, of_stub = milliseconds(stub, flags + ([*count, "--draft", "native"] if guesses else []))
        whole = of_stub + subject.further_layers * of_layer
        plain = plain or whole
        times = "".join(f"{time:12.1f}" for time in (draft, of_layer, of_stub, whole))
        gains = ", ".join(f"{length * plain / (draft + whole):.2f} at {length}" for length in lengths)
        print(f"{guesses:<8}{times}  {gains}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SUBJECTS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(SUBJECTS[sys.argv[1]], sys.argv[2:], Path(scratch))
