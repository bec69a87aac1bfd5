"""The table of precisions that an encoder can be exported in. The head is always float32."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    """`self_test_slack` is how far an engine may miss the self-test, as a share of the known scores' spread."""

    self_test_slack: float
    half: bool = False
    quantised: bool = False

    @property
    def exact(self) -> bool:
        return not (self.half or self.quantised)


PRECISIONS = {"fp32": Precision(0.05), "fp16": Precision(0.25, half=True), "int8": Precision(0.75, quantised=True)}
EXACT = "fp32"
