"""The sinks that tell a person how a run goes: its counts and its progress bar."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

from fobor.inputs.photos.walk import Walk
from fobor.inputs.video.sources import SUFFIXES
from fobor.serving.scoring import Batch, Sink
from fobor.system.progress import progress


@dataclass
class Summary:
    """What a run did.

    `verdicts` counts the rows, of which `resumed` were there already. `skipped` are files that are not photos.
    `cameras` counts their `dropped` frames and `reconnections`. `drift` says how the photos have drifted, if they have.
    `classes` counts the known rows by their label, and `noun` is what a row stands for.
    """

    used: dict[str, str] = field(default_factory=dict)
    verdicts: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    skipped: str = ""
    seconds: float = 0.0
    cameras: Counter[str] = field(default_factory=Counter)
    drift: str = ""
    classes: Counter[str] = field(default_factory=Counter)
    noun: str = "photo"

    def count(self, batch: Batch) -> None:
        for outcome in batch.outcomes:
            self.verdicts[outcome.row["verdict"]] += 1
            self.classes.update([outcome.row["label"]] * (outcome.row["verdict"] == "known"))
            self.resumed += not outcome.is_new

    def __str__(self) -> str:
        total = self.verdicts.total()
        counts = [
            f"{self.verdicts[name]} {name}"
            for name in ("known", "unknown", "review", "error")
            if name != "review" or self.verdicts[name]
        ]
        lines = [
            f"{total - self.verdicts['error'] * (self.noun == 'item')} {self.noun}s: {', '.join(counts)}."
            + (f" {self.resumed} were done before." if self.resumed else ""),
            "{engine} on {device}, {precision}: ".format(**self.used)
            + f"{(total - self.resumed) / max(self.seconds, 1e-9):.1f} {self.noun}s/s over {self.seconds:.1f} s.",
        ]
        dropped, reconnections = self.cameras["dropped"], self.cameras["reconnections"]
        has_videos = any(f" {suffix}" in self.skipped for suffix in SUFFIXES)
        by_class = ", ".join(f"{count} {name}" for name, count in self.classes.most_common())
        notes = {
            f"The known ones: {by_class}.": by_class and self.noun != "photo",
            f"Skipped, as not photos: {self.skipped}.": self.skipped,
            "--every SECONDS scores the videos among them.": has_videos,
            f"Dropped {dropped} frames that came faster than they could be scored.": dropped,
            f"Connected again {reconnections} times.": reconnections,
            self.drift: self.drift,
        }
        return "\n".join(lines + [note for note, applies in notes.items() if applies])


@contextmanager
def progress_sink(paths: list[str] | None, done: int, noun: str = "photo") -> Iterator[Sink]:
    """The bar's total is the photos under `paths`. They are counted on a thread, so that no row waits for that."""
    ended = threading.Event()

    def count() -> None:
        bar.total = max(0, sum(1 for _ in takewhile(lambda _: not ended.is_set(), Walk(paths or [], False))) - done)

    with progress(None, "Scoring", f"{noun}s") as bar:
        if paths and not bar.disable:
            threading.Thread(target=count, daemon=True).start()
        try:
            yield lambda batch: bar.update(len(batch.outcomes))
        finally:
            ended.set()
