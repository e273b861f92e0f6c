"""Time transformers as `dsc bench --random-weights` times dsc, on one GPU.

Usage: time_transformers.py MODEL.toml PROMPT_TOKENS GEN_TOKENS
"""

import statistics
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

ROUNDS = 3


def median_seconds(work: Callable[[], None]) -> float:
    """Time some rounds, after one that warms up."""
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main(definition: Path, prompt_tokens: int, gen_tokens: int) -> None:
    stated = tomllib.loads(definition.read_text(encoding="utf-8"))["architecture"]
    keys = {key: None if value == "none" else value for key, value in stated.items()}
    config = transformers.AutoConfig.for_model(**keys)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, prompt_tokens))

    def prefill() -> None:
        model(prompt, logits_to_keep=1)

    def decode() -> None:
        token, cache = prompt[:, :1], None
        for _ in range(gen_tokens):
            output = model(token, past_key_values=cache, use_cache=True)
            token, cache = output.logits.argmax(-1), output.past_key_values

    print(f"transformers {transformers.__version__} on {torch.cuda.get_device_name()}, bf16")
    with torch.inference_mode():
        print(f"prefill  {prompt_tokens / median_seconds(prefill):.1f} tokens/s", flush=True)
        print(f"decode   {gen_tokens / median_seconds(decode):.1f} tokens/s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
