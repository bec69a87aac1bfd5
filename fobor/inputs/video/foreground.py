"""What stands out from a fixed camera's background, in one small frame after another.

The background is OpenCV's mixture of Gaussians for each pixel (Zivkovic, 2004), on frames whose exposure is evened out.
A patch that differs from it is a thing only if it has a sharp outline, which soft shadows and stains lack. If that
outline is in the background and not in the frame, the patch is a ghost: the place that a thing has left.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

# The background forgets over this many seconds. What stays put and is not followed joins it after a third of them.
MEMORY_SECONDS, BACKGROUND_SHARE = 3.0, 0.7
# A pixel differs if it is four deviations from the background, and a deviation lies between these many levels of 255.
LEAST_DEVIATION, MOST_DEVIATION = 5, 20
# The difference from the background changes by this many levels across an edge. This share of a thing's outline is one.
EDGE, SHARP = 12, 0.6
# Light and shade change a pixel by up to this many levels, and its colour by up to this many.
MILD, TINT = 60, 24
# Once the light has changed by this factor, as after a black first frame or at dusk, the background starts afresh.
MOST_GAIN = 2
# A thing covers at least this share of the frame.
LEAST_AREA = 0.001
# A ghost's outline is this many times as strong in the background as in the frame.
GHOST = 1.5
# Colours are made twice as vivid, since noise, stains and shadows change brightness far more than they change hue.
VIVID = 2 * np.eye(3) - 1 / 3
SQUARE = np.ones((3, 3), np.uint8)
# Added to a box, this makes it a pixel larger on every side.
OUTWARDS = np.array([-1, -1, 1, 1])


class Blob(NamedTuple):
    """A connected patch of the foreground. Its `box` is left, top, right and bottom in pixels of the small frame."""

    box: np.ndarray
    mask: np.ndarray


class Foreground:
    """`is_moving` says whether anything moved between the last two frames."""

    def __init__(self, first: np.ndarray) -> None:
        self._model = cv2.createBackgroundSubtractorMOG2(detectShadows=False)
        self._model.setNMixtures(3)
        self._model.setBackgroundRatio(BACKGROUND_SHARE)
        self._model.setVarMin(LEAST_DEVIATION**2)
        self._model.setVarInit(2 * LEAST_DEVIATION**2)
        self._model.setVarMax(MOST_DEVIATION**2)
        self._followed, self._least = np.zeros(first.shape[:2], np.uint8), LEAST_AREA * first[..., 0].size
        self._start(first.astype(np.float32, order="C"))

    def _start(self, pixels: np.ndarray) -> None:
        self._frame = self._background = cv2.transform(pixels, VIVID)
        self._model.apply(self._frame, learningRate=1)
        self._gains, self.is_moving = np.ones(3), False

    def blobs(self, pixels: np.ndarray) -> list[Blob]:
        self._measure_gains(pixels := pixels.astype(np.float32, order="C"))
        if not (1 / MOST_GAIN < np.median(self._gains) < MOST_GAIN or self._followed.any()):
            self._start(pixels)
        before, self._frame = self._frame, cv2.transform(pixels, VIVID * self._gains)
        difference = self._frame - self._background
        self.is_moving = bool(_above_noise(_largest(abs(self._frame - before)), 2 * EDGE).sum() > self._least)
        self._edges = _above_noise(_edges(difference), EDGE, 2)
        mask = self._model.apply(self._frame, learningRate=0) * _above_noise(_largest(abs(difference)), 0)
        # Closing joins the specks of a thing that is nearly the background's colour.
        mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, SQUARE)
        outlines, soft = [], np.zeros_like(mask)
        for outline in self._outlines(mask):
            if self._is_sharp(outline):
                outlines.append(outline)
            else:
                cv2.drawContours(soft, [outline], 0, 1, cv2.FILLED)
        if soft.any():  # Things may lie within a shadow. They are what is left of it without its smooth shade.
            smooth = np.nonzero(soft > cv2.dilate(self._edges.view(np.uint8), SQUARE))
            soft[smooth] = ~_is_shade(self._frame[smooth], self._background[smooth])
            outlines += self._outlines(soft)
        return [blob for blob in map(self._blob, outlines) if blob]

    def learn(self, seconds: float, followed: Iterable[np.ndarray]) -> None:
        """Take the last frame, which lasted that many `seconds`, into the background, except for some boxes."""
        self._followed[:] = 0
        for box in followed:
            left, top, right, bottom = (box + 2 * OUTWARDS).clip(0).astype(int)
            self._followed[top:bottom, left:right] = 255
        self._model.apply(
            self._frame, knownForegroundMask=self._followed, learningRate=min(seconds / MEMORY_SECONDS, 0.1)
        )
        self._background = self._model.getBackgroundImage()

    def _measure_gains(self, pixels: np.ndarray) -> None:
        """What gives the frame the background's exposure and white balance, judged where nothing is followed."""
        free = self._followed[::6, ::6] == 0
        if free.mean() > 0.1:
            behind = self._background[::6, ::6][free] @ np.linalg.inv(VIVID)
            self._gains = np.median((behind + 2) / (pixels[::6, ::6][free] + 2), axis=0)

    def _outlines(self, mask: np.ndarray) -> list[np.ndarray]:
        """Opening removes thin lines, such as a belt's seam."""
        opened = cv2.morphologyEx(mask, cv2.MORPH_OPEN, SQUARE)
        outlines, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        return [outline[:, 0] for outline in outlines if cv2.contourArea(outline) >= self._least]

    def _is_sharp(self, outline: np.ndarray) -> bool:
        x, y = outline[((outline > 0) & (outline < np.subtract(self._edges.shape[::-1], 1))).all(1)].T
        return bool(self._edges[y, x].sum() > SHARP * len(x))

    def _blob(self, outline: np.ndarray) -> Blob | None:
        """None for a ghost, and for a mark or a reflection. The fainter a thing is, the larger it must be."""
        x, y, width, height = cv2.boundingRect(outline)
        left, top = max(0, x - 1), max(0, y - 1)
        around, rim = np.s_[top : y + height + 1, left : x + width + 1], (outline[:, 1] - top, outline[:, 0] - left)
        if _edges(self._background[around])[rim].mean() > GHOST * _edges(self._frame[around])[rim].mean():
            return None
        mask = cv2.drawContours(np.zeros((height, width), np.uint8), [outline], 0, 1, cv2.FILLED, offset=(-x, -y))
        ours, behind = (each[y : y + height, x : x + width][mask > 0] for each in (self._frame, self._background))
        contrast = np.minimum(_largest(cv2.absdiff(ours, behind)[None])[0] / MILD, 1)
        evidence = np.square(contrast if self._is_sharp(outline) else contrast[~_is_shade(ours, behind)]).sum()
        return Blob(np.array([x, y, x + width, y + height], float), mask) if evidence >= self._least else None


def _above_noise(values: np.ndarray, least: float, times: float = 3) -> np.ndarray:
    """A mask of the values that are over `least`, and over that many `times` the frame's lower quartile."""
    sample = values[::5, ::5].ravel()
    return values > max(least, times * np.partition(sample, len(sample) // 4)[len(sample) // 4])


def _is_shade(pixels: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Which pixels [N, 3] have the background's colour, only a little darker or lighter (Horprasert et al., 1999)."""
    gains = (pixels * background).sum(1, keepdims=True) / (np.square(background).sum(1, keepdims=True) + 1)
    return (abs(pixels - background).max(1) <= MILD) & (np.linalg.norm(pixels - gains * background, axis=1) <= TINT)


def _edges(image: np.ndarray) -> np.ndarray:
    """How far the values around each pixel range, in the colour where they range most."""
    return _largest(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, SQUARE))


def _largest(image: np.ndarray) -> np.ndarray:
    return reduce(np.maximum, cv2.split(image))
