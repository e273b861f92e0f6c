"""Runs the kernels in this folder on the stored tensors, and checks their results against the stored ones.

Usage: run.py [--no-torch]

With PyTorch, `run(tensors)` takes CUDA tensors by the names in launch.json, and `load()` gives the stored ones. With
--no-torch, the driver holds the memory. NVRTC is the file DSC_NVRTC if that is set, and the driver DSC_CUDA_DRIVER.
"""

import ctypes
import functools
import json
import math
import os
import site
import struct
import sys
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
SPEC = json.loads((HERE / "launch.json").read_text())
TORCH_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I32": "int32", "I64": "int64", "U8": "uint8"}
CODES = {"F32": "f", "F16": "e", "BF16": "H", "I32": "i", "I64": "q", "U8": "B"}
MAX_DYNAMIC_SHARED_BYTES = 8
# A part of an attention that saw no position has the least f32 as its logarithm, which would swamp a norm.
LARGEST = 1e30


def call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


@functools.cache
def driver() -> ctypes.CDLL:
    cuda = ctypes.CDLL(os.environ.get("DSC_CUDA_DRIVER", "libcuda.so.1"))
    call(cuda, "cuInit", 0)
    return cuda


def compile_source() -> ctypes.Array[ctypes.c_char]:
    """Compile the source with the NVRTC that is named, or else with pip's, or else with the system's."""
    named = os.environ.get("DSC_NVRTC")
    places = [Path(named)] if named else [Path(folder) / "nvidia" for folder in site.getsitepackages()]
    found = [file for place in places for file in sorted(place.rglob("libnvrtc.so.*"))]
    for builtins in found[0].parent.glob("libnvrtc-builtins.so.*") if found else []:
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(found[0]) if found else named or "libnvrtc.so")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = (HERE / SPEC["source"]).read_bytes()
    call(nvrtc, "nvrtcCreateProgram", ctypes.byref(program), source, SPEC["source"].encode(), 0, None, None)
    options = (ctypes.c_char_p * len(SPEC["options"]))(*(option.encode() for option in SPEC["options"]))
    product = "ProgramLog" if nvrtc.nvrtcCompileProgram(program, len(options), options) else "CUBIN"
    call(nvrtc, f"nvrtcGet{product}Size", program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    call(nvrtc, f"nvrtcGet{product}", program, output)
    if product != "CUBIN":
        raise RuntimeError(output.value.decode())
    return output


@functools.cache
def functions() -> list[ctypes.c_void_p]:
    """Load the kernels into the current context, and give the function of each launch."""
    module, found = ctypes.c_void_p(), []
    call(driver(), "cuModuleLoadData", ctypes.byref(module), compile_source())
    for spec in SPEC["launches"]:
        function = ctypes.c_void_p()
        call(driver(), "cuModuleGetFunction", ctypes.byref(function), module, spec["function"].encode())
        call(driver(), "cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, spec["shared_bytes"])
        found.append(function)
    return found


def launch(addresses: Mapping[str, int], stream: int = 0) -> None:
    """Enqueue all launches, given the device address of each tensor."""
    for spec, function in zip(SPEC["launches"], functions(), strict=True):
        values = [ctypes.c_uint64(addresses[it] if isinstance(it, str) else it) for it in spec["arguments"]]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (spec["blocks"], 1, 1, spec["threads"], 1, 1, spec["shared_bytes"])
        call(driver(), "cuLaunchKernel", function, *sizes, ctypes.c_void_p(stream), pointers, None)


@functools.cache
def stored() -> dict[str, tuple[str, bytes]]:
    """Give the type and the bytes of each tensor in the safetensors file."""
    data = (HERE / "tensors.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start]).items()
    return {name: (it["dtype"], data[slice(*(start + at for at in it["data_offsets"]))]) for name, it in entries}


def initial(name: str) -> bytes:
    spec = SPEC["tensors"][name]
    size = math.prod(spec["shape"]) * struct.calcsize(CODES[spec["dtype"]])
    return stored()[name][1] if name in stored() else bytes(size)


def load() -> dict[str, Any]:
    """Give the stored tensors on the GPU, with zeros for the results."""
    import torch

    tensors = {}
    for name, spec in SPEC["tensors"].items():
        flat = torch.frombuffer(bytearray(initial(name)), dtype=getattr(torch, TORCH_TYPES[spec["dtype"]]))
        tensors[name] = flat.reshape(spec["shape"]).cuda()
    return tensors


def run(tensors: Mapping[str, Any]) -> None:
    """Run the kernels on PyTorch's current stream. The tables of addresses among `tensors` are filled in first."""
    import torch

    for name, spec in SPEC["tensors"].items():
        tensor, dtype = tensors[name], getattr(torch, TORCH_TYPES[spec["dtype"]])
        if not (tensor.is_cuda and tensor.is_contiguous() and [tensor.dtype, *tensor.shape] == [dtype, *spec["shape"]]):
            raise ValueError(f"{name} must be a contiguous CUDA tensor of {dtype} with the shape {spec['shape']}")
        if "addresses" in spec:
            tensor.copy_(torch.tensor([tensors[other].data_ptr() for other in spec["addresses"]]))
    launch({name: tensor.data_ptr() for name, tensor in tensors.items()}, torch.cuda.current_stream().cuda_stream)


def results_with_torch() -> dict[str, bytes]:
    import torch

    tensors = load()
    run(tensors)
    results = (name for name, spec in SPEC["tensors"].items() if "tolerance" in spec)
    return {name: bytes(tensors[name].cpu().flatten().view(torch.uint8).tolist()) for name in results}


def results_with_driver() -> dict[str, bytes]:
    cuda, device, context = driver(), ctypes.c_int(), ctypes.c_void_p()
    call(cuda, "cuDeviceGet", ctypes.byref(device), 0)
    call(cuda, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call(cuda, "cuCtxSetCurrent", context)
    places: dict[str, ctypes.c_uint64] = {}
    for name, spec in SPEC["tensors"].items():
        table = array("Q", (places[other].value for other in spec.get("addresses", []))).tobytes()
        data, places[name] = table or initial(name), ctypes.c_uint64()
        call(cuda, "cuMemAlloc_v2", ctypes.byref(places[name]), ctypes.c_size_t(len(data)))
        call(cuda, "cuMemcpyHtoD_v2", places[name], data, ctypes.c_size_t(len(data)))
    launch({name: place.value for name, place in places.items()})
    call(cuda, "cuCtxSynchronize")
    results = {}
    for name in (name for name, spec in SPEC["tensors"].items() if "tolerance" in spec):
        buffer = ctypes.create_string_buffer(len(initial(name)))
        call(cuda, "cuMemcpyDtoH_v2", buffer, places[name], ctypes.c_size_t(len(buffer)))
        results[name] = buffer.raw
    return results


def numbers(dtype: str, data: bytes) -> Sequence[float]:
    values = struct.unpack(f"<{len(data) // struct.calcsize(CODES[dtype])}{CODES[dtype]}", data)
    return array("f", array("I", (bits << 16 for bits in values)).tobytes()) if dtype == "BF16" else values


def distance(dtype: str, one: Sequence[float], other: Sequence[float]) -> float:
    """The Euclidean distance of real numbers, and for others the count of those that differ."""
    pairs = zip(one, other, strict=False)
    if dtype in ("F32", "F16", "BF16"):
        return math.sqrt(sum((a - b) ** 2 for a, b in pairs if a != b and not b < -LARGEST))
    return sum(a != b for a, b in pairs)


def main() -> int:
    if sys.argv[1:] not in ([], ["--no-torch"]):
        sys.exit(__doc__)
    has_failed = False
    for name, data in (results_with_driver() if sys.argv[1:] else results_with_torch()).items():
        dtype, tolerance = (SPEC["tensors"][name][key] for key in ("dtype", "tolerance"))
        expected = numbers(*stored()[f"expected.{name}"])
        change = distance(dtype, numbers(dtype, initial(name)), expected)
        error = distance(dtype, numbers(dtype, data), expected) / (change or 1)
        has_failed |= not error <= tolerance
        print(f"{name}: error {error:.1e}, tolerance {tolerance:.0e}")
    print("FAILED" if has_failed else "passed")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
