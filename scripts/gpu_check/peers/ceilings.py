"""Measure what the card can do at best, and the latencies that a cost model needs."""

import torch
import triton
import triton.language as tl

from .timing import DEVICE, measure, noise, sized

# The 64-bit numbers in a cache line.
LINE = 16


@triton.jit  # type: ignore[untyped-decorator]
def nothing(unused: tl.tensor) -> None:
    pass


@triton.jit  # type: ignore[untyped-decorator]
def chase(links: tl.tensor, place: tl.tensor, STEPS: tl.constexpr) -> None:
    """Follow a chain of loads past the L1 cache. The next call goes on from there, so it finds nothing cached by this."""
    at = tl.load(place)
    for _ in range(STEPS):
        at = tl.load(links + at, cache_modifier=".cg")
    tl.store(place, at)


def copy() -> None:
    source = noise(sized(2**30, 64))
    target = torch.empty_like(source)
    # In a graph, `copy_` reaches only four fifths of what a kernel can read and write.
    measure("copy", lambda: torch.neg(source, out=target), bytes=2 * source.nbytes)


def matmul() -> None:
    side = sized(8192, 16)
    left, right = noise(side, side), noise(side, side)
    measure("matmul", lambda: left @ right.T, operations=2 * side**3)


def empty_launch() -> None:
    count, unused = sized(200, 2), noise(1)
    measure("empty launch", lambda: [nothing[(1,)](unused) for _ in range(count)], count)


def latency(name: str, lines: int) -> None:
    order, steps = torch.randperm(lines, device=DEVICE) * LINE, sized(2**14, 4)
    links = torch.zeros(lines * LINE, dtype=torch.int64, device=DEVICE)
    links[order] = order.roll(-1)
    place = order[:1].clone()
    measure(name, lambda: chase[(1,)](links, place, steps, num_warps=1), steps)


if __name__ == "__main__":
    copy()
    matmul()
    empty_launch()
    latency("L2 latency", sized(2**13, 8))
    latency("DRAM latency", sized(2**23, 8))
