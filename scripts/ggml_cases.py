#!/usr/bin/env python3
"""Print a hash of what the `gguf` package decodes from seeded random blocks, for each encoding that dsc reads.

Usage:  ggml_cases.py > abi/src/encoding/ggml/hashes.txt
Needs:  pip install gguf
"""

import importlib
import math
import struct

NAMES = [
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"),
]

# This many numbers reach every point of the largest grid.
NUMBERS = 1 << 18
MASK = (1 << 64) - 1
MULTIPLIER = 6364136223846793005


def random_bytes(count: int) -> bytes:
    state, drawn = 1, bytearray()
    for _ in range(count):
        state = (state * MULTIPLIER + 1) & MASK
        drawn.append(state >> 56)
    return bytes(drawn)


def hash_of(numbers: list[float]) -> int:
    state = 0
    for number in numbers:
        bits = 1 if math.isnan(number) else struct.unpack("<I", struct.pack("<f", number))[0]
        state = ((state << 5 | state >> 59) + bits) * MULTIPLIER & MASK
    return state


def main() -> None:
    gguf, numpy = importlib.import_module("gguf"), importlib.import_module("numpy")
    numpy.seterr(all="ignore")
    for name in NAMES:
        encoding = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[encoding]
        blocks = numpy.frombuffer(random_bytes(NUMBERS // length * size), numpy.uint8)
        print(name, encoding.value, f"{hash_of(gguf.dequantize(blocks, encoding).tolist()):016x}")


if __name__ == "__main__":
    main()
