"""Write transformers' logits after some token ids as a JSON list, or as a JSON string why it has none.

Usage: transformers_logits.py DIR IDS FILE.json

Only transformers' own code runs: none from the checkpoint, no pickle, and no kernel that its configuration names.
"""

import json
import sys
from pathlib import Path

import torch
import transformers


def last_logits(checkpoint: Path, ids: list[int]) -> list[float] | str:
    stated = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
    model_type, version = stated.get("model_type"), transformers.__version__
    if model_type not in transformers.CONFIG_MAPPING:
        return f"version {version} has no code of its own for {model_type}"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint,
        trust_remote_code=False,
        use_safetensors=True,
        local_files_only=True,
        attn_implementation="eager",
        dtype="auto",
    )
    print(f"transformers {version}, {model.dtype}, on {model.device}")
    with torch.inference_mode():
        logits: list[float] = model(torch.tensor([ids], device=model.device)).logits[0, -1].float().tolist()
    return logits


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    result = last_logits(Path(sys.argv[1]), [int(token) for token in sys.argv[2].split(",")])
    Path(sys.argv[3]).write_text(json.dumps(result), encoding="utf-8")
