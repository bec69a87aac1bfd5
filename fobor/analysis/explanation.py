"""`fobor explain`: why a bundle gave a photo its verdict, or what training makes of a photo."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fobor.analysis import pictures
from fobor.errors import check, require
from fobor.runtime.bundle import EXPLAINED, SERVED, Bundle
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph
from fobor.runtime.photos.decode import Source
from fobor.runtime.results import DecisionRule, Result
from fobor.storage import PathLike

if TYPE_CHECKING:
    from fobor.analysis.training_view import TrainingView

CLOSEST = 5


@dataclass(frozen=True)
class Explanation:
    """`terms` add up to the score. `patch_map` [P] is each patch's fit to the label's text, if the score has one."""

    result: Result
    threshold: float
    terms: dict[str, float]
    patch_map: list[float] | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        result = self.result
        return "\n".join(
            [
                f'{result.verdict}, closest to "{result.label}": score {result.score:.6g}, against a threshold of '
                f"{self.threshold:.6g}. {result.percentile:g}% of known photos score lower.",
                *(["Closest classes:"] if result.top else []),
                *(f"  {probability:7.1%}  {name}" for name, probability in result.top),
                "Terms, which add up to the score:",
                *(f"  {value:+9.4g}  {name}" for name, value in self.terms.items()),
            ]
        )


def explain(
    source: PathLike, photo: Source, *, output: PathLike | None = None, label: str | None = None
) -> "Explanation | TrainingView":
    """`source` is a bundle or a model. `output` names a PNG to draw in, and `label` a training photo's class."""
    pictures.check_picture_path(output)
    if (Path(source) / "model.json").exists():
        require("train", "torch")
        from fobor.analysis.training_view import view_training

        return view_training(source, photo, label, output)
    check(label is None, "--label is for a model. A bundle finds the class itself.")
    bundle = Bundle.open(source)
    manifest = bundle.manifest
    pixels = pictures.load_one(manifest.preprocessing, photo)
    mapped = "patches" in manifest.encoder.get("outputs", ())
    graph = Graph.of(bundle, SERVED + (EXPLAINED if mapped else EXPLAINED[:1]))
    outputs = open_engines(graph, "cpu", "auto", EngineOptions())[0].run([pixels])
    rule = DecisionRule(manifest, CLOSEST)
    (result,) = rule([os.fspath(photo) if isinstance(photo, str | os.PathLike) else None], outputs)
    check(not result.error, f"the photo can't be scored: {result.error}")
    if output:
        inner = slice(manifest.preprocessing.margin, manifest.preprocessing.margin + manifest.preprocessing.size)
        seen = pictures.enlarged(pixels[inner, inner])
        heat = {f'patches like "{result.label}"': pictures.heat(seen, outputs["patch_map"][0])} if mapped else {}
        pictures.save_panels({f"{result.verdict}: {result.label}": seen, **heat}, output)
    return Explanation(
        result,
        float(rule.thresholds[outputs["probabilities"][0].argmax()]),
        dict(zip(manifest.terms, outputs["terms"][0].tolist(), strict=True)),
        outputs["patch_map"][0].tolist() if mapped else None,
    )
