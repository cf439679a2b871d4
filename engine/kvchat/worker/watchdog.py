"""Tells a child that is stuck from one that is only slow."""

import psutil

from kvchat.worker import wire

# In heartbeats, and not by the clock, which runs on while a laptop sleeps.
_IDLE_UNTIL_STALLED = 5
_IDLE_UNTIL_STUCK = 30


class Watchdog:
    """A long pass is silent too, but it uses the CPU."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._silent = self._idle = 0
        self._cpu_seconds = 0.0

    @property
    def stalled(self) -> bool:
        return self._idle >= _IDLE_UNTIL_STALLED or self._silent >= wire.LONGEST_STEP_SECONDS // 3

    @property
    def stuck(self) -> bool:
        return self._idle >= _IDLE_UNTIL_STUCK or self._silent >= wire.LONGEST_STEP_SECONDS

    def heard(self) -> None:
        self._silent = self._idle = 0

    def tick(self) -> None:
        self._silent += 1
        if self._silent < 2:
            return
        try:
            # On Windows a virtual environment's python.exe only starts the real one.
            family = [child := psutil.Process(self._pid), *child.children()]
            used = sum(sum(process.cpu_times()[:2]) for process in family)
        except psutil.Error:
            return
        self._idle = self._idle + 1 if used - self._cpu_seconds < 0.02 else 0
        self._cpu_seconds = used
