"""Writes the PTX beside this file. It needs `pip install triton==3.6.0`, and no GPU."""

import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def k(c, a, b, SIZE: tl.constexpr, DEPTH: tl.constexpr, TRANSPOSED: tl.constexpr, NEGATED: tl.constexpr):
    i = tl.arange(0, SIZE)
    sums = tl.zeros((SIZE, SIZE), tl.float32)
    for d in range(0, DEPTH, SIZE):
        left = tl.load(a + i[:, None] * DEPTH + (d + i)[None, :])
        # This keeps the left operand of a wgmma in registers.
        if NEGATED:
            left = -left
        if TRANSPOSED:
            right = tl.load(b + (d + i)[:, None] * SIZE + i[None, :])
        else:
            right = tl.load(b + i[None, :] * DEPTH + (d + i)[:, None])
        sums = tl.dot(left, right, sums)
    tl.store(c + i[:, None] * SIZE + i[None, :], sums)


for name, sm, number, size, transposed, negated in [
    ("mma_bf16", 80, "bf16", 32, False, False),
    ("mma_f16_transposed", 80, "fp16", 32, True, False),
    ("wgmma_bf16", 90, "bf16", 64, False, True),
]:
    constants = {"SIZE": size, "DEPTH": 256, "TRANSPOSED": transposed, "NEGATED": negated}
    signature = {"c": "*fp32", "a": f"*{number}", "b": f"*{number}"} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(k, signature, constants, {(index,): [["tt.divisibility", 16]] for index in range(3)})
    kernel = triton.compile(source, GPUTarget("cuda", sm, 32), {"num_warps": 4, "num_stages": 3})
    Path(__file__).with_name(f"{name}.ptx").write_text(kernel.asm["ptx"])
