"""What can be asked of export."""

import math
from dataclasses import dataclass

from fobor.errors import check
from fobor.storage import PathLike

TARGETS = ("cpu", "gpu")
PRECISIONS = ("auto", "fp32", "fp16", "int8")


def check_accept(accept: float) -> None:
    check(0.5 <= accept <= 0.9999, f"accept is {accept:g}. Use a share from 0.5 to 0.9999, such as 0.95.")


@dataclass(frozen=True)
class ExportOptions:
    """`react` is a percentile and `react_level` a value; `bats` is in deviations; `ash` is the percentage dropped.

    `unknown` holds examples of unknown photos. `target` defaults to the kind of this machine.
    """

    score: str = "auto"
    temperature: float = 1.0
    react: float | None = None
    react_level: float | None = None
    bats: float | None = None
    ash: float | None = None
    tta: bool = False
    accept: float = 0.95
    per_class: bool = False
    unknown: tuple[PathLike, ...] = ()
    target: str | None = None
    precision: str = "auto"
    fast: bool = False
    all_patches: bool = False
    trt: bool = False
    compute_capability: str | None = None

    def __post_init__(self) -> None:
        check_accept(self.accept)
        check(1e-3 <= self.temperature <= 1e3, f"the temperature is {self.temperature:g}. Use 0.001 to 1000.")
        check(
            self.react is None or 1 < self.react <= 100, f"react is {self.react}. Use a percentile, such as 90, or off."
        )
        check(self.react is None or self.react_level is None, "--react and --react-level both set the level. Pass one.")
        check(self.react_level is None or math.isfinite(self.react_level), "the ReAct level must be a finite number.")
        check(self.bats is None or 0 < self.bats < 1e3, f"bats is {self.bats}. Use a number of deviations, such as 1.")
        check(self.ash is None or 1 < self.ash < 100, f"ash is {self.ash}. Use the percentage to drop, such as 90.")
        check(self.target in (None, *TARGETS), f'there is no target "{self.target}". Use cpu or gpu.')
        check(self.precision in PRECISIONS, f'there is no precision "{self.precision}". Use {", ".join(PRECISIONS)}.')
        check(not (self.fast and self.all_patches), "--fast merges patches, and --all-patches forbids it. Pass one.")
        check(not (self.trt and self.target == "cpu"), "--trt builds for a GPU. Leave out --target cpu.")
        check(self.trt or not self.compute_capability, "--compute-capability is for TensorRT. Add --trt.")
