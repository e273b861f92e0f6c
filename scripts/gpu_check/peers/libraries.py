"""Time cuBLAS, the FP8 and grouped matmuls and attention, through PyTorch, at the shapes of dsc's kernels.

Usage: python3 -m gpu_check.peers.libraries DEPTH
"""

import sys

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .timing import DEVICE, IS_REHEARSAL, measure, noise, sized

# The columns and the depth of each matmul.
BF16 = {
    "V2-Lite queries and latent": (3648, 2048),
    "V2-Lite attention output": (2048, 2048),
    "V2-Lite shared gate and up": (5632, 2048),
    "V2-Lite dense down": (2048, 10944),
    "V2-Lite head": (102400, 2048),
}
FP8 = {"V4.1 queries": (32768, 1280), "V4.1 attention output": (5120, 8192), "V4.1 shared gate and up": (4608, 5120)}
EXPERTS = {"V2-Lite experts' gate and up": (2816, 2048), "V2-Lite experts' down": (2048, 1408)}
CHUNKS = (512, 2048)

# A step reads each weight once, so the timed weights take turns until they have pushed each other out of the L2 cache.
BEYOND_L2_BYTES = 400_000_000


def matmul(name: str, rows: int, columns: int, depth: int, dtype: torch.dtype) -> None:
    copies = sized(BEYOND_L2_BYTES // (columns * depth * dtype.itemsize) + 1, 1)
    left, weights = noise(rows, depth, deviation=1).to(dtype), noise(copies, columns, depth, deviation=1).to(dtype)
    one = torch.ones((), device=DEVICE)

    def work() -> None:
        for weight in weights:
            if dtype == torch.bfloat16:
                torch.mm(left, weight.T)
            else:
                # This has one scale for each tensor and FP8 activations, which is less work than dsc does.
                torch._scaled_mm(left, weight.T, one, one, out_dtype=torch.bfloat16)

    measure(name, work, copies, bytes=weights[0].nbytes, operations=2 * rows * columns * depth)


def grouped(name: str, tokens: int, columns: int, depth: int) -> None:
    experts = sized(64, 6)
    rows = 6 * tokens
    left, weights = noise(rows, depth, deviation=1), noise(experts, columns, depth)
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=DEVICE) * (rows // experts)
    amounts = {"bytes": weights.nbytes, "operations": 2 * rows * columns * depth}
    measure(name, lambda: torch._grouped_mm(left, weights.transpose(1, 2), ends), 1, **amounts)


def attention(name: str, queries: int, depth: int) -> None:
    """V2-Lite's attention, once its keys and values have been projected."""
    heads, keys = 16, depth + queries
    query, key, value = (noise(1, heads, *shape, deviation=1) for shape in ((queries, 192), (keys, 192), (keys, 128)))
    mask = causal_lower_right(queries, keys)
    operations = 2 * heads * queries * (depth + (queries + 1) / 2) * (192 + 128)
    measure(name, lambda: scaled_dot_product_attention(query, key, value, mask), operations=operations)
    if depth:
        # This mask rules out PyTorch's fastest kernels, and deep in a sequence it saves little.
        measure(f"{name}, unmasked", lambda: scaled_dot_product_attention(query, key, value), operations=operations)


def main(depth: int) -> None:
    def shrunk(*sizes: int) -> list[int]:
        return [min(size, 16) if IS_REHEARSAL else size for size in sizes]

    for shapes, dtype in ((BF16, torch.bfloat16), (FP8, torch.float8_e4m3fn)):
        for name, shape in shapes.items():
            for rows in (1, 8, *CHUNKS):
                few, columns, inner = shrunk(rows, *shape)
                matmul(f"{name}, batch {rows}", few, columns, inner, dtype)
    for tokens in CHUNKS:
        for name, shape in EXPERTS.items():
            grouped(f"{name}, {tokens} tokens", *shrunk(tokens, *shape))
        for cached in (0, depth):
            attention(f"V2-Lite attention, {tokens} tokens at depth {cached}", *shrunk(tokens, cached))


if __name__ == "__main__":
    main(int(sys.argv[1]))
