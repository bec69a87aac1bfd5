"""`fobor explain`: why a bundle gave a photo its verdict, or what training makes of a photo."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fobor.analysis import pictures
from fobor.analysis.neighbours import Neighbour, neighbours
from fobor.bundle.bundle import EXPLAINED, SERVED, Bundle
from fobor.errors import check, require
from fobor.head.terms import SCOUT
from fobor.inputs.photos.decode import Source
from fobor.runtime.engines import open_engines
from fobor.runtime.engines.base import EngineOptions, Graph, Outputs
from fobor.runtime.results import DecisionRule, Result
from fobor.system.files import PathLike, check_output

if TYPE_CHECKING:
    from fobor.analysis.training_view import TrainingView

CLOSEST = 5
_WORST = (
    "Its most unfamiliar region reaches {:.1f}, where usual is under 1. Its box is {:.0%}, {:.0%} to {:.0%}, {:.0%}."
)


@dataclass(frozen=True)
class Explanation:
    """Why a bundle gave a photo its verdict.

    `terms` add up to the score. `patch_map` [P] is each patch's fit to the label's text, if the score has one.
    `nearest` are the training photos and examples of unknowns that it is most like, if the bundle has a support set.
    """

    result: Result
    threshold: float
    terms: dict[str, float]
    patch_map: list[float] | None
    nearest: list[Neighbour]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        result, counted = self.result, {name: value for name, value in self.terms.items() if value}
        is_scouts = bool(counted) and all(name.startswith(SCOUT) for name in counted)
        return "\n".join(
            [
                f'{result.verdict}, closest to "{result.label}": score {result.score:.6g}, against a threshold of '
                f"{self.threshold:.6g}. {result.percentile:g}% of known photos score lower.",
                *([_WORST.format(max(map(max, result.map)), *result.box)] if result.map and result.box else []),
                *(["Closest classes:"] if result.top else []),
                *(f"  {probability:7.1%}  {name}" for name, probability in result.top),
                *(["The scout is sure enough to pass it alone."] if is_scouts else []),
                "Terms, which add up to the score:",
                *(f"  {value:+9.4g}  {name}" for name, value in (counted if is_scouts else self.terms).items()),
                *(["Nearest photos that it has learned from, by likeness:"] if self.nearest else []),
                *(f"  {each.likeness:7.2f}  {each.name} ({each.label or 'unknown'})" for each in self.nearest),
            ]
        )


def explain(
    source: PathLike, photo: Source, *, output: PathLike | None = None, label: str | None = None
) -> Explanation | TrainingView:
    """`source` is a bundle or a model. `output` names a PNG to draw in, and `label` a training photo's class."""
    check_output(output, (".png",), pictures.MARK)
    if (Path(source) / "model.json").exists():
        require("train", "torch")
        from fobor.analysis.training_view import view_training

        return view_training(source, photo, label, output)
    check(label is None, "--label is for a model. A bundle finds the class itself.")
    bundle = Bundle.open(source)
    manifest = bundle.manifest
    pixels = pictures.load_one(manifest.preprocessing, photo)
    outputs, nearest = _run(bundle, pixels)
    rule = DecisionRule(manifest, CLOSEST)
    (result,) = rule([os.fspath(photo) if isinstance(photo, str | os.PathLike) else None], outputs)
    check(not result.error, f"the photo can't be scored: {result.error}")
    if output:
        seen = pictures.seen(pixels, manifest.preprocessing.margin)
        panels = {pictures.caption(result.verdict, result.label or "", len(manifest.classes)): seen}
        # An inspector would take a second heat map for defects too, so only one is drawn.
        if result.map:
            panels[f"unfamiliar: {pictures.map_caption(result)}"] = pictures.unfamiliar(seen, result)
        elif "patch_map" in outputs:
            panels[f'patches like "{result.label}"'] = pictures.heat(seen, outputs["patch_map"][0])
        pictures.save_panels(panels, output)
    return Explanation(
        result,
        float(rule.thresholds[outputs["probabilities"][0].argmax()]),
        dict(zip(manifest.terms, outputs["terms"][0].tolist(), strict=True)),
        outputs["patch_map"][0].tolist() if "patch_map" in outputs else None,
        nearest,
    )


def _run(bundle: Bundle, pixels: np.ndarray) -> tuple[Outputs, list[Neighbour]]:
    def outputs_of(graph: Graph) -> Outputs:
        return open_engines(graph, "cpu", "auto", EngineOptions())[0].run([pixels])

    if not bundle.has_support:
        mapped = "patches" in bundle.manifest.encoder.get("outputs", ())
        return outputs_of(Graph.of(bundle, SERVED + (EXPLAINED if mapped else EXPLAINED[:1]))), []
    features, head = outputs_of(Graph.encoder_of(bundle)), bundle.head()
    return head(features), neighbours(features, head, bundle.support(), bundle.manifest.classes)
