"""What can be asked of export."""

import math
from dataclasses import dataclass

from fobor.bundle.precisions import PRECISIONS
from fobor.calib.calibration import Goal
from fobor.errors import check
from fobor.system.files import PathLike

TARGETS = ("cpu", "gpu")


@dataclass(frozen=True)
class ExportOptions:
    """`react` is a percentile and `react_level` a value; `bats` is in deviations; `ash` is the percentage dropped.

    `unknown` holds examples of unknown photos. `target` defaults to the kind of this machine. With `fresh`, nothing is
    kept of what an earlier bundle in the same place was taught. `inspect` adds the term that looks at each patch, and
    by default the training photos decide.
    """

    score: str = "auto"
    temperature: float = 1.0
    react: float | None = None
    react_level: float | None = None
    bats: float | None = None
    ash: float | None = None
    tta: bool = False
    accept: float | None = None
    max_false_accept: float | None = None
    per_class: bool = False
    keep_suspects: bool = False
    unknown: PathLike | tuple[PathLike, ...] = ()
    fresh: bool = False
    target: str | None = None
    precision: str = "auto"
    fast: bool = False
    all_patches: bool = False
    no_scout: bool = False
    inspect: bool | None = None
    trt: bool = False
    compute_capability: str | None = None

    def __post_init__(self) -> None:
        _ = self.goal
        check(1e-3 <= self.temperature <= 1e3, f"the temperature is {self.temperature:g}. Use 0.001 to 1000.")
        check(
            self.react is None or 1 < self.react <= 100, f"react is {self.react}. Use a percentile, such as 90, or off."
        )
        check(self.react is None or self.react_level is None, "--react and --react-level both set the level. Pass one.")
        check(self.react_level is None or math.isfinite(self.react_level), "the ReAct level must be a finite number.")
        check(self.bats is None or 0 < self.bats < 1e3, f"bats is {self.bats}. Use a number of deviations, such as 1.")
        check(self.ash is None or 1 < self.ash < 100, f"ash is {self.ash}. Use the percentage to drop, such as 90.")
        check(self.target in (None, *TARGETS), f'there is no target "{self.target}". Use cpu or gpu.')
        check(
            self.precision in ("auto", *PRECISIONS),
            f'there is no precision "{self.precision}". Use auto, {", ".join(PRECISIONS)}.',
        )
        check(not (self.fast and self.all_patches), "--fast merges patches, and --all-patches forbids it. Pass one.")
        check(not (self.trt and self.target == "cpu"), "--trt builds for a GPU. Leave out --target cpu.")
        check(self.trt or not self.compute_capability, "--compute-capability is for TensorRT. Add --trt.")

    @property
    def goal(self) -> Goal:
        return Goal(self.accept, self.max_false_accept, self.per_class or None)

    @property
    def shapes(self) -> bool:
        """Whether the activations are clipped or shaped."""
        return any(value is not None for value in (self.react, self.react_level, self.bats, self.ash))
