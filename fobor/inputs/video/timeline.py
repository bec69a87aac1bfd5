"""Numbers and times for a clip's frames, whatever its own clock does."""

import math
from dataclasses import dataclass

# In a format whose clock may restart, a leap of more seconds than this is a restart, as in FFmpeg's own tools.
LEAP = 10


@dataclass
class Timeline:
    """Numbers and times frames, in the order that they are shown. `number`, `seconds` and `end` are the latest one's.

    `tick` is the clock's unit in seconds, and `rate` the usual number of frames a second.
    """

    tick: float
    rate: float
    may_restart: bool
    number: int = -1
    seconds: float = -1.0
    end: float = 0.0
    # Once the file has ended: the time at which its last packet is decoded, in ticks.
    last_decoded: float = math.inf
    _zero: float | None = None

    def advance(self, stamp: int | None, duration: int | None) -> None:
        """A frame with no time stamp, or with one that breaks the order, starts where the one before it ends."""
        seconds = self.end
        if stamp is not None:
            stated = math.nan if self._zero is None else stamp * self.tick - self._zero
            if self.seconds <= stated <= self.end + (LEAP if self.may_restart else math.inf):
                seconds = stated
            elif self._zero is None or self.may_restart:
                self._zero = stamp * self.tick - seconds
        # A file that is still being written can end with a frame that was stored ahead of some that are shown before
        # it. At a steady rate their places are kept free, so that no number changes when they arrive.
        is_ahead = stamp is not None and stamp > self.last_decoded and self.number == round(self.seconds * self.rate)
        self.number = max(self.number + 1, round(seconds * self.rate) if is_ahead else 0)
        self.seconds, self.end = seconds, seconds + (duration * self.tick if duration else 1 / self.rate)
