"""Telling apart things that touch, by the necks between them in the blob's distance transform."""

import cv2
import numpy as np

from fobor.inputs.video.foreground import Blob

# A neck is at most this share as thick as the blob's thickest place, and each thing at least this share.
NECK, THINNEST = 0.6, 0.75
# Each thing fills this share of its convex hull, which a person with a shadow, or a ragged blob, does not.
SOLIDITY = 0.9
# In a blob of under this many pixels from its middle to its edge, a neck may be noise.
LEAST_RADIUS = 6


def parts_of(blob: Blob) -> list[np.ndarray]:
    """The boxes of the things in a blob, in their order along it. Any doubt leaves it whole."""
    depth = cv2.distanceTransform(np.pad(blob.mask, 1), cv2.DIST_L2, 5)[1:-1, 1:-1]
    count, cores = cv2.connectedComponents((depth > NECK * depth.max()).view(np.uint8))
    if count < 3 or depth.max() < LEAST_RADIUS:
        return [blob.box]
    nearest = np.argmin(
        [cv2.distanceTransform((cores != n).view(np.uint8), cv2.DIST_L2, 5) for n in range(1, count)], 0
    )
    boxes = []
    for number in range(count - 1):
        part = ((nearest == number) & (blob.mask > 0)).view(np.uint8)
        hull = cv2.contourArea(cv2.convexHull(cv2.findNonZero(part)))
        if depth[part > 0].max() < THINNEST * depth.max() or part.sum() < SOLIDITY * hull:
            return [blob.box]
        x, y, width, height = cv2.boundingRect(part)
        boxes.append(np.array([x, y, x + width, y + height]) + np.tile(blob.box[:2], 2))
    along = int(blob.mask.shape[0] > blob.mask.shape[1])
    return sorted(boxes, key=lambda box: box[along])
