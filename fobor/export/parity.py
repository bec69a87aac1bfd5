"""Export's proof: the bundle beside the float32 PyTorch model."""

from dataclasses import dataclass

import numpy as np
import torch

from fobor.network.composed import Network
from fobor.runtime.bundle import SERVED, Calibration
from fobor.runtime.engines.base import Outputs

# The largest root-mean-square difference of scores, as a share of the spread of known photos' scores. An error of
# share e costs about 1 + e^2 in variance, so int8's limit widens the known scores by 6%.
DRIFT_LIMITS = {"fp32": 0.01, "fp16": 0.1, "int8": 0.35}


@dataclass(frozen=True)
class Parity:
    """`drift` leaves out a shift common to all photos, which the threshold has absorbed."""

    photos: int
    drift: float
    flipped: int
    relabelled: int

    def __str__(self) -> str:
        return (
            f"on {self.photos} photos, scores drift by {self.drift:.1%} of their spread, "
            f"{self.flipped} verdicts flip and {self.relabelled} labels change"
        )


@torch.no_grad()
def run_reference(network: Network, photos: np.ndarray) -> Outputs:
    parts = [network(batch) for batch in torch.from_numpy(photos).split(4)]
    return {name: torch.cat([part[name] for part in parts]).numpy() for name in SERVED}


def spread_of(calibration: Calibration, reference: Outputs) -> float:
    """Of known scores. Where very few are held out, the checked photos' own spread is the better measure."""
    own = float(reference["score"].std()) if calibration.photos < 10 else 0.0
    return max(float(np.std(calibration.scores)), own, 1e-4 * abs(calibration.threshold), 1e-12)


def compare(got: Outputs, reference: Outputs, calibration: Calibration, exact: bool) -> Parity:
    errors = got["score"].astype(float) - reference["score"]
    shift = 0 if exact else errors.mean()
    flipped = (got["score"] >= calibration.threshold) != (reference["score"] + shift >= calibration.threshold)
    relabelled = got["probabilities"].argmax(1) != reference["probabilities"].argmax(1)
    drift = np.sqrt(np.mean((errors - shift) ** 2)) / spread_of(calibration, reference)
    return Parity(len(errors), float(drift), int(flipped.sum()), int(relabelled.sum()))
