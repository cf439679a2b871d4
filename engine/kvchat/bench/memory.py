"""How much memory a process has needed. psutil knows the peak only on Windows."""

import os
import sys
from pathlib import Path

import psutil


def peak_memory(process: psutil.Process | None = None) -> int:
    """The most bytes that a process has had resident. For another one on macOS, its size now."""
    process = process or psutil.Process()
    if sys.platform == "win32":
        return int(process.memory_info().peak_wset)
    if sys.platform == "linux":
        status = Path(f"/proc/{process.pid}/status").read_bytes().split()
        return int(status[status.index(b"VmHWM:") + 1]) * 1024
    import resource

    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return own if process.pid == os.getpid() else int(process.memory_info().rss)
