"""Compiling and launching this folder's kernels."""

import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from vllm_kernels_cuda.hopper.wgmma import wgmma_header
from vllm_kernels_cuda.nvrtc import build, checked

TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
BLOCK_BYTES = 227 * 1024  # Of shared memory.
SHARED_BYTES = BLOCK_BYTES - 2048  # What a launch may ask for, if its kernel declares little.
_FOLDER = Path(__file__).parent


class GraphNode(NamedTuple):
    capture: int
    handle: int


class Kernel:
    """The function `name` of `name.cu`. It compiles in the background, and loads on first use.

    It takes one struct: tensor maps, then pointers, then ints. It is launched with PDL, under the
    rules in `vllm_kernels_triton.launch`.
    """

    def __init__(self, name: str, dtype: torch.dtype, widths: tuple[int, ...], **constants: Any):
        """`widths` are those of the wgmma instructions that it uses."""
        self._name = name
        lines = [f"#define {key} {value}" for key, value in constants.items()]
        lines += [f"#define NAME {name}", f'#define TYPE "{TYPES[dtype]}"']
        lines.append((_FOLDER / f"{name}.cu").read_text())
        headers = {path.name: path.read_text() for path in sorted(_FOLDER.glob("*.cuh"))}
        headers["wgmma.cuh"] = wgmma_header(widths)
        self.binary = _compilers().submit(build, "\n".join(lines), headers, "sm_90a")

    @cached_property
    def _function(self) -> Any:
        module = checked(driver.cuModuleLoadData(self.binary.result()))
        function = checked(driver.cuModuleGetFunction(module, self._name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, BLOCK_BYTES - _static_bytes(function)))
        return function

    @property
    def static_bytes(self) -> int:
        """The shared memory that it declares."""
        return _static_bytes(self._function)

    def load(self) -> None:
        """Wait until it is compiled, and put it on the device."""
        _ = self._function

    def launch(
        self,
        grid: tuple[int, int, int],
        threads: int,
        shared: int,
        maps: list[bytes],
        tensors: list[Tensor | None],
        ints: list[int],
        replaces: GraphNode | None = None,
    ) -> None:
        """`replaces` is a node of the graph being captured, which then runs this launch instead."""
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        values = struct.pack(f"{len(addresses)}Q{len(ints)}i", *addresses, *ints)
        arguments = ctypes.create_string_buffer(b"".join([*maps, values, bytes(64)]))  # Padding.
        pointers = ctypes.c_void_p(ctypes.addressof(arguments))
        if replaces:
            node = driver.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.kernelParams = self._function, ctypes.addressof(pointers)
            node.gridDimX, node.gridDimY, node.gridDimZ = grid
            node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
            node.sharedMemBytes = shared
            checked(driver.cuGraphKernelNodeSetParams(driver.CUgraphNode(replaces.handle), node))
            return
        config = _launch_config(grid, threads, shared, _stream())
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))


kernel = cache(Kernel)


def _static_bytes(function: Any) -> int:
    size = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    return checked(driver.cuFuncGetAttribute(size, function))


def _stream() -> int:
    # With no device named, PyTorch first asks whether there is any, which takes long.
    return torch.cuda.current_stream(torch.cuda.current_device()).cuda_stream


def last_node() -> GraphNode | None:
    """In the graph being captured, the one that the next launch follows, if there is just one."""
    _, capture, _, nodes, *_ = checked(driver.cuStreamGetCaptureInfo(_stream()))
    return GraphNode(int(capture), int(nodes[0])) if len(nodes) == 1 else None


def tensor_map(tensor: Tensor, box_rows: int, box_bytes: int = 128) -> bytes:
    """The TMA descriptor of a contiguous tensor, whose columns it counts in 16-bit words."""
    return _contiguous_map(tensor.data_ptr(), tensor.shape, tensor.itemsize, box_rows, box_bytes)


@lru_cache(maxsize=4096)
def _contiguous_map(
    address: int, shape: tuple[int, ...], itemsize: int, box_rows: int, box_bytes: int
) -> bytes:
    sizes = [shape[-1] * itemsize // 2, *shape[-2::-1]]
    strides = [2 * stride for stride in accumulate(sizes[:-1], mul)]
    return _encode_map(address, sizes, strides, [box_bytes // 2, box_rows, 1][: len(shape)])


def strided_map(tensor: Tensor, box_rows: int) -> bytes:
    """Likewise for 16-bit values, of which only a row need be contiguous."""
    strides = [2 * stride for stride in tensor.stride()[-2::-1]]
    box = [64, box_rows, 1][: tensor.ndim]
    return _encode_map(tensor.data_ptr(), list(tensor.shape[::-1]), strides, box)


@lru_cache(maxsize=1024)
def sliding_map(address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    """A contiguous matrix as planes of `box_rows` rows, one of which starts at each row."""
    sizes = [row_bytes // 2, box_rows, rows - box_rows + 1]
    return _encode_map(address, sizes, [row_bytes, row_bytes], [64, box_rows, 1])


def sliced_map(matrix: Tensor, box_rows: int, box_slices: int) -> bytes:
    """A contiguous matrix as [slices of 128 bytes, rows, 128 bytes].

    A ragged last slice runs on into the next row, so then there must be one more past the end.
    """
    row_bytes = matrix[0].nbytes
    sizes, box = [64, len(matrix), -(-row_bytes // 128)], [64, box_rows, box_slices]
    return _encode_map(matrix.data_ptr(), sizes, [row_bytes, 128], box)


def _encode_map(address: int, sizes: list[int], strides: list[int], box: list[int]) -> bytes:
    """Each list starts at the innermost axis, except that `strides`, in bytes, leaves that out."""
    rank = len(sizes)
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank,
            address,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * rank,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # Zeros.
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


@lru_cache(maxsize=1024)
def _launch_config(grid: tuple[int, int, int], threads: int, shared: int, stream: int) -> Any:
    pdl = driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    config.attrs, config.numAttrs = [pdl], 1
    return config


def finish_compiling() -> None:
    """Wait for every kernel asked for so far, and let the compiler's threads go."""
    compilers = _compilers()
    _compilers.cache_clear()
    compilers.shutdown()


@cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), "vllm-nvrtc")
