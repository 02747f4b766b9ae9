"""Memory that goes back to the driver slows the GPU for a while, so nothing is timed until that has passed."""

import time

# The driver clears it in the background. On an H200 that went at about 460 GB/s, and took a tenth of the bandwidth.
CLEARED_BYTES_PER_SECOND = 300e9


class MemoryScrub:
    def __init__(self) -> None:
        self._ends_at = 0.0

    def begin(self, freed_bytes: int) -> None:
        self._ends_at = max(self._ends_at, time.monotonic()) + max(0, freed_bytes) / CLEARED_BYTES_PER_SECOND

    def wait(self) -> None:
        if (seconds := self._ends_at - time.monotonic()) > 0:
            time.sleep(seconds)
