"""Measures the server's memory from inside, to tell a leak from what malloc keeps."""

import ctypes
import os
import sys
from pathlib import Path

WARM_UP = 0.2
MAX_GROWTH = 0.1
#: As the deployment guide advises. glibc's default is 8 arenas for each core, and each
#: keeps the space of the largest result that it has held. Set it to 0 to see that.
MALLOC_ARENA_MAX = os.environ.get("MALLOC_ARENA_MAX", "2")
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


def resident_mib(pid):
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / _MIB


def measure_memory():
    """Return this process's figures. Only a leak raises those that are in use."""
    figures = {
        "resident MiB": resident_mib(os.getpid()),
        "thousands of Python blocks in use": sys.getallocatedblocks() / 1000,
    }

    if mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None):
        mallinfo.restype = _Mallinfo
        heap = mallinfo()
        figures["MiB of malloc's heap in use"] = (heap.uordblks + heap.hblkhd) / _MIB
        figures["MiB freed, but kept by malloc"] = heap.fordblks / _MIB

    return figures
