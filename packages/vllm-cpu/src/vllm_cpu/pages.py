"""Giving back a tensor's pages, while its address stays valid."""

import ctypes
import mmap

from torch import Tensor


def discard(tensor: Tensor) -> None:
    """Its values are lost. Pages that it shares with anything else stay."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and tensor.is_contiguous():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
