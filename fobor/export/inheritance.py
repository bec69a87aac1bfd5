"""What an export keeps of the bundle that it replaces: all that `teach` and `calibrate` have added, or a refusal."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.calib.calibration import Goal
from fobor.calib.support import Role, Support
from fobor.errors import check
from fobor.export.options import ExportOptions
from fobor.head.forward import Head
from fobor.system.progress import log
from fobor.teaching.refit import inherited_goal


@dataclass(frozen=True)
class Inheritance:
    """`earlier` is the bundle in the way, if it has been changed since its own export."""

    earlier: Bundle | None
    goal: Goal

    @classmethod
    def at(cls, folder: Path, model: str, options: ExportOptions) -> Inheritance:
        earlier = None if options.fresh else Bundle.replaced_at(folder)
        if not earlier or not ((manifest := earlier.manifest).changes or manifest.calibration.source == "site"):
            return cls(None, options.goal)
        inheritance = cls(earlier, options.goal)
        if manifest.model != model:
            inheritance._check_nothing_taught("another model")
        return inheritance

    def changes_kept(self, origin: str) -> tuple[str, ...]:
        return self.earlier.manifest.changes if self.earlier and self._fits(origin) else ()

    def carried(
        self, origin: str, classes: tuple[str, ...], support: Support, head: Head
    ) -> tuple[tuple[str, ...], Support, Head, Goal]:
        """What to fit on. `origin` names all that the support set's features depend on."""
        if not self.earlier:
            return classes, support, head, self.goal
        manifest = self.earlier.manifest
        if not self._fits(origin):
            self._check_nothing_taught("other options")
            log.warning(
                "The bundle's threshold of %.6g was set by `fobor calibrate`, and does not carry over to this new "
                "detector. Run `fobor calibrate` again.",
                manifest.calibration.threshold,
            )
            return classes, support, head, self.goal
        log.info(
            "Keeping what the bundle has had from `fobor %s`.", "` and `fobor ".join(sorted(set(manifest.changes)))
        )
        kept = self.earlier.support()
        kept += support[(support.roles == Role.UNKNOWN) & ~np.isin(support.keys, kept.keys)]
        goal = self.goal.over(inherited_goal(manifest.calibration, kept))
        return manifest.classes, kept, kept.offering(self.earlier.head()), goal

    def _fits(self, origin: str) -> bool:
        return bool(self.earlier and self.earlier.has_support and self.earlier.manifest.origin == origin)

    def _check_nothing_taught(self, cause: str) -> None:
        assert self.earlier
        check(
            "teach" not in self.earlier.manifest.changes,
            f"{self.earlier.folder} has been taught, and that does not carry over to a bundle from {cause}. Export to "
            "another folder and teach that the same photos, or pass --fresh to drop what was taught.",
        )
