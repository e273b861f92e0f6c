#!/usr/bin/env python3
"""Convert conformance cases to GGUF files with llama.cpp's own converter.

Usage:  make_gguf_cases.py LLAMA_CPP_DIR OUT_DIR CASE...
Needs:  pip install torch transformers sentencepiece

The files keep every weight exactly, so each has the expected logits of its case.
"""

import importlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

DATA = Path(__file__).resolve().parent.parent / "tests" / "data"


def adapt_converter() -> None:
    base, deepseek = (importlib.import_module(f"conversion.{name}") for name in ("base", "deepseek"))
    bf16 = importlib.import_module("gguf").GGMLQuantizationType.BF16
    # The converter knows only published tokenizers. The miniature ones cut words as GPT-2 does.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    # It would round V4's FP8 to Q8_0, and insists that V3.2 adds a BOS token.
    usual = deepseek.DeepseekV4Model.tensor_force_quant
    deepseek.DeepseekV4Model.tensor_force_quant = lambda self, name, *rest: (
        bf16 if name in self._dsv4_fp8_dequantized else usual(self, name, *rest)
    )
    deepseek.DeepseekV32Model.set_vocab = deepseek.DeepseekV2Model.set_vocab


def convert(converter: Path, case: str, out: Path) -> None:
    scheme = json.loads((DATA / case / "config.json").read_text()).get("quantization_config")
    has_f32_scales = scheme is not None and scheme.get("scale_fmt") != "ue8m0"
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(DATA / case, Path(scratch) / case, ignore=shutil.ignore_patterns("expected.*"))
        sys.argv = ["", str(folder), "--outfile", str(out), "--outtype", "f32" if has_f32_scales else "bf16"]
        runpy.run_path(str(converter), run_name="__main__")


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    source, out, cases = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    adapt_converter()
    for case in cases:
        convert(source / "convert_hf_to_gguf.py", case, out / f"{case}.gguf")


if __name__ == "__main__":
    main()
