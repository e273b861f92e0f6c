"""Write a tiny Granite MoE with random weights, and the logits that transformers gives for it.

Usage: make_granite_case.py DIR

It needs torch and transformers. Seeds are tried until no choice of expert or token is near a tie.
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

VOCAB, HIDDEN, WIDTH, LAYERS, HEADS, KV_HEADS, EXPERTS, CHOSEN = 387, 96, 64, 2, 6, 2, 6, 3
PROMPT_TOKENS, REPLY_TOKENS = 70, 32
CONFIG = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
    "embedding_multiplier": 0.3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 6.0,
    "bos_token_id": 382,
    "eos_token_id": 383,
}
MULTIPLIERS = ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"]


def random_weights() -> dict[str, torch.Tensor]:
    """Weights in BF16, under the names of IBM's release."""

    def matrix(*shape: int) -> torch.Tensor:
        return torch.randn(shape) / shape[-1] ** 0.5

    def norm() -> torch.Tensor:
        return 1 + 0.3 * torch.randn(HIDDEN)

    kv_width = HIDDEN // HEADS * KV_HEADS
    weights = {"model.embed_tokens": torch.randn(VOCAB, HIDDEN), "model.norm": norm()}
    for layer in range(LAYERS):
        own = {
            "input_layernorm": norm(),
            "post_attention_layernorm": norm(),
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN),
            "self_attn.k_proj": matrix(kv_width, HIDDEN),
            "self_attn.v_proj": matrix(kv_width, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN),
            "block_sparse_moe.router.layer": matrix(EXPERTS, HIDDEN),
            "block_sparse_moe.input_linear": matrix(EXPERTS, 2 * WIDTH, HIDDEN),
            "block_sparse_moe.output_linear": 4 * matrix(EXPERTS, HIDDEN, WIDTH),
        }
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in own.items()}
    return {f"{name}.weight": tensor.bfloat16() for name, tensor in weights.items()}


def load(folder: Path, dtype: torch.dtype, **changes: float) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", **changes
    )


def margin(scores: torch.Tensor, kept: int) -> float:
    """The narrowest gap, over all rows, between the last of the `kept` best scores and the next."""
    best = scores.topk(kept + 1).values
    return float((best[..., -2] - best[..., -1]).min())


def try_seed(folder: Path, seed: int) -> bool:
    torch.manual_seed(seed)
    save_file(random_weights(), folder / "model.safetensors", metadata={"format": "pt"})
    model, prompt = load(folder, torch.float32), torch.randint(382, (1, PROMPT_TOKENS))
    tokens = prompt
    for _ in range(REPLY_TOKENS):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    whole, greedy = model(tokens[:, :-1], output_router_logits=True), tokens[0, PROMPT_TOKENS:]
    greedy_margin = margin(whole.logits[0, PROMPT_TOKENS - 1 :], 1)
    router_margin = margin(torch.cat(whole.router_logits), CHOSEN)
    if (
        greedy_margin < 0.02
        or router_margin < 1e-3
        or len(set(greedy.tolist())) < 16
        or CONFIG["eos_token_id"] in greedy
    ):
        return False

    logits = model(prompt).logits[0]

    def distance(other: Any) -> float:
        return float(f"{(other(prompt).logits[0] - logits).abs().max():.3g}")

    expected = {"tokens": prompt[0].int(), "logits": logits.contiguous(), "greedy": greedy.int()}
    save_file(expected, folder / "expected.safetensors")
    case = {
        "prompt_ids": prompt[0].tolist(),
        "greedy_ids": greedy.tolist(),
        "tolerance": 0.001,
        "covers": ["stacked experts", "softmax over the chosen experts", "four multipliers", "tied head"],
        "source": f"transformers {transformers.__version__}, f32, seed {seed}",
        "measured": {
            "expected_vs_f64": distance(load(folder, torch.float64)),
            "min_greedy_margin": round(greedy_margin, 4),
            "min_router_margin": round(router_margin, 4),
        },
        "ablations": {f"{key}=1": distance(load(folder, torch.float32, **{key: 1.0})) for key in MULTIPLIERS},
    }
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in case.items())
    (folder / "case.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
    return True


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n", encoding="utf-8")
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        next(seed for seed in itertools.count() if try_seed(folder, seed))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
