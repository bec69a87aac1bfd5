import numpy as np
import pytest
from PIL import Image

from fobor import Result
from fobor.analysis import pictures

BLACK = Image.new("RGB", (140, 140))
YELLOW = (0.6 * pictures.HEAT[-1]).astype(int)


def drawn(peak, verdict):
    """A map of 14 x 14 patches that falls away from a peak."""
    rows, columns = np.mgrid[:14, :14]
    grid = peak * np.exp(-((rows - 4) ** 2 + (columns - 9) ** 2) / 30)
    return np.asarray(pictures.unfamiliar(BLACK, Result(None, verdict, map=grid.tolist()))).astype(int)


@pytest.mark.parametrize("peak", [1.3, 3, 30])
def test_a_gross_defect_keeps_its_shape(peak):
    rows, columns = np.nonzero((abs(drawn(peak, "known") - YELLOW) < 12).all(-1))
    assert (rows.mean(), columns.mean()) == pytest.approx((44.5, 94.5), abs=1)
    assert len(rows) < 0.02 * 140 * 140


def test_a_usual_photo_looks_dark_and_only_one_that_fails_is_boxed():
    assert drawn(0.7, "known").max() < 100
    assert [(drawn(1.2, verdict) == 255).all(-1).any() for verdict in ("known", "review", "unknown")] == [0, 1, 1]


def test_a_photo_that_is_turned_away_is_not_captioned_as_its_closest_class():
    assert pictures.caption("unknown", "good", 1) == 'unknown: not "good"'
    assert pictures.caption("unknown", "nuts", 3) == 'unknown: closest to "nuts"'
