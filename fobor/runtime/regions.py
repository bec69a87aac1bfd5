"""Where a photo is unfamiliar: the box around the worst region of a patch map."""

import numpy as np

from fobor.inputs.photos.boxes import Box

# The region holds the patches that touch the peak and rise at least this share of the way to it from the median.
REGION_LEVEL = 0.6
SMOOTHING = np.array([0.31, 0.38, 0.31])


def as_grid(values: np.ndarray) -> np.ndarray:
    """[P] -> [side, side]."""
    return values.reshape(round(len(values) ** 0.5), -1)


def as_map(values: np.ndarray) -> np.ndarray:
    """The graph's distances as a smoothed grid. The patches on a mark's rim are the oddest, and this joins them."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(as_grid(values), 1, "edge"), (3, 3))
    return windows @ SMOOTHING @ SMOOTHING


def worst_box(grid: np.ndarray, region: Box) -> Box:
    """Left, top, right and bottom, as shares of a photo whose `region` the grid covers."""
    hot = grid >= np.interp(REGION_LEVEL, [0, 1], [np.median(grid), grid.max()])
    inside = np.arange(grid.size).reshape(grid.shape) == grid.argmax()
    while True:
        wide = np.lib.stride_tricks.sliding_window_view(np.pad(inside, 1), (3, 3)).any((2, 3))
        if np.array_equal(inside, inside := inside | (wide & hot)):
            break
    (rows, columns), (left, top, right, bottom) = np.nonzero(inside), region
    across = np.interp([columns.min(), columns.max() + 1], [0, len(grid)], [left, right]).round(4).tolist()
    down = np.interp([rows.min(), rows.max() + 1], [0, len(grid)], [top, bottom]).round(4).tolist()
    return across[0], down[0], across[1], down[1]
