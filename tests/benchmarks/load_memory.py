"""Measures the server's memory from inside, to tell a leak from what malloc keeps."""

import ctypes
import os
import sys
from pathlib import Path

_MIB = 2**20


class _Mallinfo(ctypes.Structure):
    """glibc's ``struct mallinfo2``."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def measure_memory():
    """Return this process's figures. Only a leak raises those that are in use."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    figures = {
        "resident MiB": pages * os.sysconf("SC_PAGE_SIZE") / _MIB,
        "thousands of Python blocks in use": sys.getallocatedblocks() / 1000,
    }

    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _Mallinfo
        heap = mallinfo()
        figures["MiB of malloc's heap in use"] = (heap.uordblks + heap.hblkhd) / _MIB
        figures["MiB freed, but kept by malloc"] = heap.fordblks / _MIB

    return figures
