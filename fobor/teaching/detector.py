"""The public `Detector`: the runtime's, which can also be taught."""

from collections.abc import Mapping
from typing import Any

from fobor.runtime import detector
from fobor.system.files import PathLike


class Detector(detector.Detector):
    """Use `Detector.load`. One detector can be shared by threads, and on a CPU by forked processes."""

    def teach(self, photos: PathLike | Mapping[str, Any] | None = None, **keywords: Any) -> Any:
        """As `fobor.teach` on this detector's bundle, which it then uses."""
        from fobor.teaching.teaching import teach  # a program that only scores should not wait for this import

        own: dict[str, Any] = {"device": self.choice.device, "engine": self.choice.engine, "bgr": self.bgr}
        own["trust_engine"] = self.choice.options.trust_engine
        result = teach(self.bundle.folder, photos, **own | keywords)
        self.refresh()
        return result
