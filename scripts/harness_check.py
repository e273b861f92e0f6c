"""Have lm-evaluation-harness score a small task on SmolLM2, through `dsc serve --exact` and with transformers.

`lm_eval` must be on PATH, with its extras `api` and `hf`.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from local_server import serving
from recipes import KEY, recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 0.01

# This fills more than a page of the cache, so most prompts are scored after a hit.
PREAMBLE = (
    "The ferry to the island leaves at seven each morning, unless there is fog. On board, the mate passes the time with a "
    "quiz for the children. He reads out one question after another, and whoever first calls out the right answer may ring "
    "the bell as the boat comes into the harbour. Here are the questions of one morning in March, with their answers.\n\n"
)
# The first choice is the right one.
QUESTIONS = {
    "What do bees make?": ["honey", "wool", "glass bottles", "thunder"],
    "How many legs has a spider?": ["eight", "two", "about forty", "none at all"],
    "Which city is the capital of Norway?": ["Oslo", "Zürich", "São Paulo", "東京"],
    "What is 6 times 7?": ["42", "13", "67", "1,024"],
    "What does water become in a frost?": ["ice", "steam", "a kind of sand", "vinegar"],
    "Where does the sun rise?": ["in the east", "in the west", "in the north", "under the sea"],
}


def write_task(folder: Path) -> None:
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (folder / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": PREAMBLE,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    # JSON is YAML too.
    (folder / "quiz.yaml").write_text(json.dumps(task))


def log_likelihoods(command: list[str], task: Path) -> list[float]:
    """Run the harness on the task in that folder, and give the score of each choice of each question."""
    with TemporaryDirectory() as output:
        flags = ["--tasks", "quiz", "--include_path", str(task), "--log_samples", "--output_path", output]
        subprocess.run([*command, *flags], check=True)
        (samples,) = Path(output).rglob("samples_*.jsonl")
        rows = sorted(map(json.loads, samples.read_text(encoding="utf-8").splitlines()), key=lambda row: row["doc_id"])
    return [float(score) for row in rows for score, _ in row["filtered_resps"]]


def main() -> int:
    log: list[str] = []
    with TemporaryDirectory() as folder:
        task = Path(folder)
        write_task(task)
        with serving(MODEL, "--exact", "--api-key", KEY, "--max-context", "2048", "--threads", "1", log=log) as url:
            ours = log_likelihoods(recipe("lm-evaluation-harness", url), task)
        reference = ["lm_eval", "--model", "hf", "--device", "cpu", "--model_args", f"pretrained={MODEL},dtype=float32"]
        theirs = log_likelihoods(reference, task)
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    prompt, cached = (sum(map(int, re.findall(rf"{kind}_tokens=(\d+)", "".join(log)))) for kind in ("prompt", "cached"))
    print(f"{len(ours)} log-likelihoods differ by at most {difference:.6f}; {cached} of {prompt} tokens were cached")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(__doc__ if sys.argv[1:] else main())
