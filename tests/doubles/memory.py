"""Memory that exposes faults."""

import ctypes
import mmap
import os

import numpy as np

IS_SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.malloc.restype, _libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def fenced_bytes(size):
    """Bytes of 0xFF that end where an unreadable page begins."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    assert _libc.mprotect(whole.ctypes.data + pages, mmap.PAGESIZE, 0) == 0
    whole[:pages] = 0xFF
    return whole[pages - size : pages]


class FencedBlock:
    """A GPU's memory, aligned to no more than 16 bytes. The host can touch it only while it is open."""

    def __init__(self, size):
        self.size, self._bytes = size, fenced_bytes(size + -size % 16)
        self.address = self._bytes.ctypes.data
        self.set_open(False)

    def set_open(self, is_open):
        start = self.address - self.address % mmap.PAGESIZE
        access = mmap.PROT_READ | mmap.PROT_WRITE if is_open else 0
        assert _libc.mprotect(start, self.address + self.size - start, access) == 0


class SanitizedBlock:
    """From AddressSanitizer's own allocator, which knows both of its ends to the byte."""

    def __init__(self, size):
        self.size, self.address = size, _libc.malloc(size)
        ctypes.memset(self.address, 0xFF, size)

    def set_open(self, is_open):
        pass

    def __del__(self, free=_libc.free):
        free(self.address)


Block = SanitizedBlock if IS_SANITIZED else FencedBlock
