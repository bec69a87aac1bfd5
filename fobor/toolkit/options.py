"""What can be asked of training."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fobor.errors import FoborError, check, choose
from fobor.inputs.photos.preprocessing import WHOLE_FRAME, Preprocessing
from fobor.system.files import PathLike
from fobor.toolkit.methods import METHODS, Method
from fobor.toolkit.recipes import settings_for
from fobor.toolkit.settings import Settings

TIMM_PREFIX = "timm/"
DEFAULT, CLIP = "ViT-B-16-SigLIP2", "ViT-B-16"
SMALL, SMALL_SIZE = "timm/vit_small_patch14_dinov2.lvd142m", 168
# At this size the small encoder takes an eighth of the default one's time.
SCOUT_SIZE = 126
# The methods that have no prompts.
TEXTLESS = ("features", "classifier")


@dataclass(frozen=True)
class TrainOptions:
    """The keywords of `train`.

    `settings` change the recipe's by name. `prompts` is a research program's checkpoint, used in place of tuning. A
    `method`, `backbone` or `size` that is not given is filled in from the other options. With `items`, class folders
    may hold clips, and each thing that passes in one is learned. A `scout` is a small second encoder, which passes
    plainly known photos alone. By default there is one beside the default backbone's published weights.
    """

    method: str = ""
    fobor: bool = True
    recipe: str = "auto"
    backbone: str = ""
    small: bool = False
    size: int | None = None
    scout: bool | None = None
    weights: PathLike | None = None
    epochs: int | None = None
    seed: int = 0
    shots: int | None = None
    class_names: PathLike | None = None
    val: PathLike | None = None
    frame: str | None = None
    region: tuple[float, float, float, float] = WHOLE_FRAME
    items: bool = False
    prompts: PathLike | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    device: str = "auto"

    def __post_init__(self) -> None:
        check(not (self.small and self.backbone), "--small is short for a backbone. Pass it or --backbone.")
        for name, value in self._defaults().items():
            object.__setattr__(self, name, getattr(self, name) or value)
        has_text, needs_text = not self.backbone.startswith(TIMM_PREFIX), self.method not in TEXTLESS
        check(
            has_text or not needs_text,
            f"{self.backbone} has no text tower for --method {self.method}. Leave it out, or use classifier.",
        )
        check(needs_text or not has_text, f"--method {self.method} needs --backbone timm/NAME, such as {SMALL}.")
        check(not (self.scout and self.method == "classifier"), "a classifier takes no scout. Leave out --scout.")
        check(0 <= self.seed < 2**32, f"the seed is {self.seed}. Use 0 to {2**32 - 1}.")
        check(self.shots is None or self.shots >= 1, f"shots is {self.shots}. Use 1 or more.")
        for name in ("weights", "class_names", "val", "frame", "prompts"):
            check(getattr(self, name) != "", f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out.")
        check("," not in self.device, "training uses one GPU. Name one, such as --device cuda:0.")
        check(
            not self.items or (self.region == WHOLE_FRAME and self.shots is None and self.method != "classifier"),
            "--items learns the whole of every item. Leave out --region, --shots and --method classifier.",
        )
        Preprocessing(frame=self.frame or "crop", region=self.region)
        for option, reason in self._without_effect():
            raise FoborError(f"{option} has no effect {reason}. Leave it out.")

    def _defaults(self) -> dict[str, Any]:
        """The published recipe, imported prompts and weights with no backbone named are for OpenAI's CLIP."""
        is_clips = self.recipe == "paper" or self.prompts or self.weights
        backbone = self.backbone or (SMALL if self.small else CLIP if is_clips else DEFAULT)
        method = "features" if backbone.startswith(TIMM_PREFIX) else "locoop"
        return {
            "backbone": backbone,
            "method": method,
            "size": SMALL_SIZE if self.small and self.size is None else self.size,
        }

    @property
    def wants_scout(self) -> bool:
        is_default = self.backbone == DEFAULT and not self.weights and not self.size
        return is_default if self.scout is None else self.scout

    def changes(self) -> dict[str, Any]:
        """All that these options change in the recipe's settings."""
        without_fobor = {} if self.fobor else {"abs": False, "cfr": False}
        return {**without_fobor, **({} if self.epochs is None else {"epochs": self.epochs}), **self.settings}

    def _without_effect(self) -> Iterator[tuple[str, str]]:
        """Each option that another makes pointless, with the reason."""
        method = choose(METHODS, self.method, "method")
        settings = settings_for(method, self.recipe, self.changes())
        if self.class_names and self.method == "features":
            yield "--class-names", "with a backbone that has no text tower"
        if self.prompts and not method.class_loss:
            yield "--prompts", f"with --method {self.method}"
        if self.prompts or not method.class_loss:
            reason = f"with {'--prompts' if self.prompts else f'--method {self.method}'}, which tunes nothing"
            asked = {"--no-fobor": not self.fobor, "--recipe": self.recipe != "auto", "--epochs": self.epochs}
            yield from ((option, reason) for option, given in asked.items() if given)
            used = {"negative_labels": self.method not in TEXTLESS, "name_position": self.prompts}
            yield from ((f"--set {name}", reason) for name in self.settings if not used.get(name))
            return
        if not self.fobor and not Settings().changed(method.published).fobor:
            yield "--no-fobor", f"with --method {self.method}, which has no FoBoR"
        if (
            self.epochs
            and (lengths := {"epochs", "steps"} & set(self.settings))
            and (settings.steps or "epochs" in lengths)
        ):
            yield "--epochs", f"beside --set {min(lengths)}"
        for names, is_idle, reason in _idle_settings(self, method, settings):
            yield from ((f"--set {name}", reason) for name in names.split() if is_idle and name in self.settings)


def _idle_settings(options: TrainOptions, method: Method, settings: Settings) -> list[tuple[str, bool, str]]:
    """Rows of some settings' names, whether this training would ignore them, and why."""
    entropy_weight = settings.alpha if settings.abs else settings.entropy_weight
    return [
        ("abs cfr", not options.fobor, "beside --no-fobor"),
        ("alpha eta", not settings.abs, "without ABS"),
        ("entropy_weight", settings.abs, "with ABS, whose weight is alpha"),
        ("beta blend n_class n_patch", not settings.cfr, "without CFR"),
        ("blend n_class n_patch", not settings.beta, "where beta is 0"),
        ("eta kappa_share", not entropy_weight, "where the entropy term's weight is 0"),
        ("kappa_share", method.background_prompt, f"with --method {options.method}"),
        ("force", options.method != "fa", "without --method fa"),
        ("context", bool(settings.initial_words), "beside initial_words, which set the number of vectors"),
        ("epochs", bool(settings.steps), "beside steps"),
        ("warm_up_rate", bool(settings.steps) or settings.epochs == 1, "unless training runs for several --epochs"),
        ("views", settings.crop == 1, "where crop is 1, which gives only the plain view"),
    ]
