"""Frames of a scene that stood still, which are one photo however many there are."""

from collections import defaultdict, deque

import numpy as np
from PIL import Image

from fobor.calib.support import MAX_PHOTOS_A_CLASS, Entry

# Two frames show the same scene if no square of BLOCK pixels differs by more than LEVELS of 255. Averaging a square
# removes a sensor's noise, while another part, or the same one put down again, changes some square by far more.
BLOCK, LEVELS = 8, 4


class StillFrames:
    """Is shown photos one by one, and remembers the latest of each class."""

    def __init__(self) -> None:
        self._seen: defaultdict[tuple[int, int], deque[np.ndarray]] = defaultdict(
            lambda: deque(maxlen=MAX_PHOTOS_A_CLASS)
        )

    def repeats(self, photo: Entry, pixels: np.ndarray) -> bool:
        """Whether the photo shows the same scene as an earlier one with its label and role."""
        seen, blocks = self._seen[photo.label, photo.role], np.asarray(Image.fromarray(pixels).reduce(BLOCK), np.int16)
        if seen and (np.abs(np.array(seen) - blocks).max((1, 2, 3)) <= LEVELS).any():
            return True
        seen.append(blocks)
        return False
