"""What the tests of the Python package share. They need `dsc` and scripts/ on the path, and the binary beside them."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import dsc
import scripted

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
LLAMA, VISION = DATA / "llama", DATA / "v41-vision"
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"

BINARY = [str(BUILT / "dsc")]
MODULE = [sys.executable, "-m", "dsc"]

# The most seconds that anything may take. The machine may be busy, so this only tells a hang from progress.
PATIENCE = 300

SMALL = {"target": "cpu", "threads": 1, "max_context": 2048}
SMALL_FLAGS = ["--target", "cpu", "--threads", "1", "--max-context", "2048"]

THOUGHT, ANSWER = "Let me see.", "It is sunny."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]

_scratch = tempfile.TemporaryDirectory()
atexit.register(_scratch.cleanup)
SCRATCH = Path(_scratch.name)
os.environ["DSC_CACHE_DIR"] = str(SCRATCH / "cache")
# Children may be started in another folder.
os.environ["PYTHONPATH"] = str(Path(dsc.__file__).resolve().parent.parent)


def folder():
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def case(model):
    return json.loads((model / "case.json").read_text())


@functools.cache
def engine(model, **settings):
    return dsc.Engine(model, **SMALL | settings)


@functools.cache
def tool_model():
    """A checkpoint that thinks and calls a tool, or gives an answer once its prompt has `scripted.FLAG`."""
    model, form = folder(), scripted.FORMATS["V4.1"]
    scripted.write(model, form, THOUGHT, [*form.call("weather", "city", "Paris"), scripted.EOS], [ANSWER, scripted.EOS])
    return model


@functools.cache
def endless_model():
    """A definition of a model whose context takes far longer than `PATIENCE` to fill."""
    definition = folder() / "model.toml"
    definition.write_text(
        f"[model]\nsource = {json.dumps(str(LLAMA))}\n[limits]\nmax_context = 1048576\nmax_batch = 1\n"
    )
    return definition


def run(command, *arguments, check=False, **keywords):
    words = [*command, *map(str, arguments)]
    return subprocess.run(words, check=check, capture_output=True, text=True, timeout=PATIENCE, **keywords)


def run_json(model, *flags):
    """What the binary's `dsc run --json` prints."""
    done = run(BINARY, "run", model, "--json", *SMALL_FLAGS, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def python(code, *arguments):
    """Starts another Python, whose input and output are pipes."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-u", "-c", code, *map(str, arguments)], text=True, **pipes)
