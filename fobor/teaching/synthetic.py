"""Pictures that no user means to pass: blank frames, noise and generated patterns."""

import numpy as np

from fobor.calib.support import Entry, Role
from fobor.runtime.self_test import self_test_pixels


def synthetic_pictures(side: int) -> dict[Entry, np.ndarray]:
    """A head learns from some as unknowns. The others are kept from it, so that trying them is a fair test."""
    random, shape = np.random.default_rng(0), (side, side, 3)
    y, x = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j][..., None]
    rings, chequers, stripes = self_test_pixels(side)
    learned = {
        "a black frame": 0,
        "a grey frame": 128,
        "a white frame": 255,
        "a blue frame": (0, 40, 200),
        "a dark frame with sensor noise": random.normal(8, 4, shape),
        "coloured noise": random.uniform(0, 255, shape),
        "grey noise": random.normal(128, 40, (side, side, 1)),
        "a pattern of rings": rings,
        "a chequerboard": 255 * ((8 * x // 1 + 8 * y // 1) % 2),
    }
    tried = {
        "a dim frame": 40,
        "a green frame": (0, 140, 0),
        "soft noise": random.normal(150, 30, shape),
        "a gradient": 255 * x,
        "a pattern of squares": chequers,
        "a pattern of stripes": stripes,
    }
    return {
        Entry(name, name, role=role): np.broadcast_to(values, shape).clip(0, 255).astype(np.uint8)
        for role, pictures in ((Role.SYNTHETIC, learned), (Role.SYNTHETIC_TEST, tried))
        for name, values in pictures.items()
    }
