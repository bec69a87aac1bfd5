"""Made-up features with the shapes that real sites have, for testing the fit with no encoder."""

from dataclasses import replace

import numpy as np

from fobor.calib.calibration import Goal
from fobor.calib.fit import fit, scores_of
from fobor.calib.support import Entry, Role, Support
from fobor.head.forward import Head
from fobor.head.scores import SCORES, constants_of
from fobor.head.spec import HeadSpec

WIDTH = 96


class World:
    """Classes whose photos lie about `spread` from their centres, in a few directions more than in the rest."""

    def __init__(self, classes, spread=0.5, seed=0):
        self.random, self.classes, self.spread = np.random.default_rng(seed), classes, spread
        self.centres = self.noise(classes + 8)
        self.count, self.names = 0, tuple(map(str, range(classes)))

    def noise(self, count):
        return self.random.normal(size=(count, WIDTH)) * np.geomspace(2, 0.5, WIDTH) / WIDTH**0.5

    def photos(self, labels):
        """Labels past the classes' are of unknown kinds."""
        sizes = self.spread * self.random.lognormal(0, 0.12, (len(labels), 1))
        return self.centres[labels] + sizes * self.noise(len(labels))

    def support(self, x, labels, role=Role.TRAINING, lesson=0, correction=0):
        """Each training photo with one view, which lies 0.3 from it."""
        views = 2 if role in (Role.TRAINING, Role.UNKNOWN) else 1
        names = [f"{self.count + number:05}" for number in range(len(x))]
        self.count += len(x)
        labels = np.broadcast_to(labels, len(x))
        rows = [
            Entry(n, n, label, role, view, lesson, correction)
            for n, label in zip(names, labels, strict=True)
            for view in range(views)
        ]
        features = x.repeat(views, 0) + 0.3 * self.noise(len(rows)) * np.array([row.view for row in rows])[:, None]
        features = features.astype(np.float32)
        return Support.of(rows, {"global": features, "texture": features}, {})

    def items(self, x, labels):
        """Each row is an item in a clip, which has three views."""
        support = self.support(x.repeat(3, 0) + 0.05 * self.noise(3 * len(x)), labels.repeat(3))
        names = [f"clip-0123abcd#item{int(name) // 3}-{int(name) % 3}.png" for name in support.names]
        return replace(support, names=np.array(names, object))

    def training(self, shots):
        labels = np.arange(self.classes).repeat(shots)
        return self.support(self.photos(labels), labels)

    def fit(self, support, goal=None, **options):
        spec = HeadSpec("fused", self.classes, SCORES["fused"].terms, constants=constants_of(SCORES["fused"].terms))
        return fit(support, Head(spec), self.names, goal or Goal(), **options)

    def passing(self, fitted, x):
        scores = scores_of(fitted.head, self.support(x, 0, Role.SITE)).values
        return np.mean(scores >= fitted.calibration.threshold)

    def new_known(self, count=1000):
        return self.photos(np.arange(count) % self.classes)
