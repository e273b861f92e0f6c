"""Time the decode of one sequence by a DeepSeek-V2-Lite in PyTorch and Triton, with random weights, in a CUDA graph.

Usage: python3 -m gpu_check.peers.decode DEPTH TOKENS [--compile]

It has what a fast engine has: absorbed attention, joined projections, shared experts among the routed ones, and
sampling on the device. Unlike dsc, it does not wait for each token to reach the host. `--compile` has torch.compile
fuse the small operations.
"""

import sys
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from .timing import DEVICE, noise, seconds_of, show, sized

LAYERS, VOCABULARY, WIDTH = sized(27, 3), sized(102400, 64), sized(2048, 32)
HEADS, HEAD, LATENT, ROTARY = sized(16, 2), sized(128, 8), sized(512, 16), sized(64, 4)
DENSE, EXPERT = sized(10944, 48), sized(1408, 24)
ROUTED, CHOSEN, SHARED = sized(64, 4), sized(6, 2), 2

# The rows of a matrix that one program multiplies, and how far along them it reads at a time.
TILE = (8, 512)

Layer = dict[str, Tensor]


@triton.jit  # type: ignore[untyped-decorator]
def chosen_rows(
    stack: tl.tensor,
    vectors: tl.tensor,
    ids: tl.tensor,
    products: tl.tensor,
    vector_stride: int,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    slot = tl.program_id(1)
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    starts = stack + (tl.load(ids + slot) * ROWS + rows) * DEPTH
    sums = tl.zeros((TILE_ROWS, TILE_DEPTH), tl.float32)
    for first in tl.static_range(0, DEPTH, TILE_DEPTH):
        along = first + tl.arange(0, TILE_DEPTH)
        weights = tl.load(starts[:, None] + along[None, :], mask=along[None, :] < DEPTH, other=0.0)
        vector = tl.load(vectors + slot * vector_stride + along, mask=along < DEPTH, other=0.0)
        sums += weights.to(tl.float32) * vector.to(tl.float32)[None, :]
    tl.store(products + slot * ROWS + rows, tl.sum(sums, 1))


@torch.library.custom_op("peer::chosen_matvec", mutates_args=())  # type: ignore[untyped-decorator]
def chosen_matvec(stack: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
    """Multiply the matrices that `ids` picks from `stack` by a vector each, or all by the same. The result is f32."""
    _, rows, depth = stack.shape
    products, stride = unwritten(stack, vectors, ids), depth if len(vectors) > 1 else 0
    chosen_rows[(rows // TILE[0], len(ids))](stack, vectors.contiguous(), ids, products, stride, rows, depth, *TILE)
    return products


def unwritten(stack: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
    return vectors.new_empty((ids.shape[0], stack.shape[1]), dtype=torch.float32)


chosen_matvec.register_fake(unwritten)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, 1e-6)


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return (silu(gate) * up).bfloat16()


def attend(x: Tensor, layer: Layer, cache: Tensor, position: Tensor, turn: Tensor, mask: Tensor) -> Tensor:
    projected = linear(norm(x, layer["attention_norm"]), layer["input"])[0]
    plain, latent, rotary = projected.split([HEADS * HEAD, LATENT, (HEADS + 1) * ROTARY])
    # The key's rotary part is rotated as one more head.
    rotary = rotary.view(HEADS + 1, ROTARY)
    rotary = rotary * turn[0] + rotary.roll(ROTARY // 2, -1) * turn[1]
    cache.index_copy_(0, position, torch.cat([norm(latent, layer["latent_norm"]), rotary[HEADS]])[None])
    queries = torch.cat([torch.bmm(plain.view(HEADS, 1, HEAD), layer["keys"])[:, 0], rotary[:HEADS]], -1)
    weights = torch.addmm(mask, queries, cache.T, alpha=(HEAD + ROTARY) ** -0.5).softmax(-1)
    values = torch.bmm((weights @ cache[:, :LATENT])[:, None], layer["values"])
    return torch.addmm(x, values.view(1, -1), layer["output"].T)


def dense(x: Tensor, layer: Layer) -> Tensor:
    return torch.addmm(x, swiglu(linear(norm(x, layer["norm"]), layer["gate_up"])), layer["down"].T)


def moe(x: Tensor, layer: Layer) -> Tensor:
    normed = norm(x, layer["norm"])
    shares, ids = linear(normed, layer["router"])[0].softmax(-1, dtype=torch.float32).topk(CHOSEN, sorted=False)
    shares, ids = torch.cat([shares, layer["shared_shares"]]), torch.cat([ids, layer["shared_ids"]])
    outputs = chosen_matvec(layer["down"], swiglu(chosen_matvec(layer["gate_up"], normed, ids)), ids)
    return x + (outputs * shares[:, None]).sum(0).bfloat16()


def random_layer(is_dense: bool) -> Layer:
    stack, inner = ((), DENSE) if is_dense else ((ROUTED + SHARED,), EXPERT)
    return {
        "attention_norm": 1 + noise(WIDTH),
        "input": noise(HEADS * HEAD + LATENT + (HEADS + 1) * ROTARY, WIDTH),
        "latent_norm": 1 + noise(LATENT),
        "keys": noise(HEADS, HEAD, LATENT),
        "values": noise(HEADS, LATENT, HEAD),
        "output": noise(WIDTH, HEADS * HEAD),
        "norm": 1 + noise(WIDTH),
        "router": noise(ROUTED, WIDTH),
        "shared_shares": torch.ones(SHARED, device=DEVICE),
        "shared_ids": torch.arange(ROUTED, ROUTED + SHARED, device=DEVICE),
        "gate_up": noise(*stack, 2 * inner, WIDTH),
        "down": noise(*stack, WIDTH, inner),
    }


def ensure_right(stack: Tensor, vector_count: int) -> None:
    """Check `chosen_matvec` against PyTorch, since a kernel that skipped work would win unfairly."""
    ids, vectors = torch.tensor([ROUTED + 1, 0], device=DEVICE), noise(vector_count, stack.shape[2], deviation=1)
    expected = (stack[ids].float() * vectors.float()[:, None]).sum(-1)
    torch.testing.assert_close(chosen_matvec(stack, vectors, ids), expected, atol=1e-3, rtol=1e-3)


def time_decode(layers: list[Layer], depth: int, tokens: int, parts: list[Callable[..., Tensor]]) -> None:
    attention, experts = parts
    # A graph has one shape, so attention reads the whole cache and masks what is not there yet.
    length = -(-(depth + tokens) // 64) * 64
    caches = [noise(length, LATENT + ROTARY, deviation=1) for _ in layers]
    embedding, head, last_norm = noise(VOCABULARY, WIDTH, deviation=1), noise(VOCABULARY, WIDTH), 1 + noise(WIDTH)
    places = torch.arange(length, device=DEVICE)
    angles = places[:, None] * 1e4 ** (-torch.arange(0, ROTARY, 2, device=DEVICE) / ROTARY)
    turns = torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)], 1).bfloat16()
    token, position, logits = places[:1].clone(), places[:1] + depth, torch.zeros(1, VOCABULARY, device=DEVICE)

    def step() -> None:
        x, turn = embedding[token], turns[position][0]
        mask = torch.where(places > position, -torch.inf, 0.0).bfloat16()
        for number, (layer, cache) in enumerate(zip(layers, caches)):
            x = (experts if number else dense)(attention(x, layer, cache, position, turn, mask), layer)
        logits.copy_(linear(norm(x, last_norm), head))
        token.copy_((logits - torch.empty_like(logits).exponential_().log()).argmax(-1))
        position.add_(1)

    seconds = seconds_of(step, tokens, before=lambda: position.fill_(depth))
    if not logits.isfinite().all():
        raise SystemExit("error: the peer's logits are not finite")
    show(f"depth {depth}", seconds, tokens=1)


def main(depth: int, tokens: int, is_compiled: bool) -> None:
    layers = [random_layer(is_dense=number == 0) for number in range(LAYERS)]
    ensure_right(layers[1]["gate_up"], 1)
    ensure_right(layers[1]["down"], 2)
    parts = [torch.compile(part, dynamic=False, fullgraph=True) if is_compiled else part for part in (attend, moe)]
    for cached in (0, depth):
        time_decode(layers, cached, tokens, parts)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), "--compile" in sys.argv[3:])
