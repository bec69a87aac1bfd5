"""Counts and verdicts on filmed belts, beside the same items as still photos, and beside scoring whole frames.

Each of BELTS is a folder with a line.mp4, and a line.json that lists each item's `class`, or null, and the seconds at
which it `enters` and `leaves`. ITEMS is a bundle from `train --items`. STILLS is one that was trained on the same
things as photos, and it scores the files that the list gives as each item's `photo`.
"""

import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy.optimize import linear_sum_assignment

import fobor
from fobor.serving.result_file import read_rows
from fobor.serving.rows import Row


def rows_of(detector: fobor.Detector, clip: Path, **options: Any) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        fobor.serve_batch(detector, clip, Path(folder, "rows.csv"), **options)
        return list(read_rows(Path(folder, "rows.csv")))


def answer(verdict: str, label: str | None) -> str | None:
    return label if verdict == "known" else None


def pairs_of(rows: list[Row], truth: list[dict[str, Any]]) -> list[tuple[Row, dict[str, Any]]]:
    """Each item is paired with at most one row whose best view is of its time."""
    seconds = np.array([row["seconds"] for row in rows])[:, None]
    enters, leaves = np.array([(item["enters"], item["leaves"]) for item in truth]).T
    is_in_view = (enters <= seconds) & (seconds <= leaves)
    pairs = zip(*linear_sum_assignment((seconds - (enters + leaves) / 2) ** 2 + 1e6 * ~is_in_view), strict=True)
    return [(rows[row], truth[item]) for row, item in pairs if is_in_view[row, item]]


def outcome(given: str | None, truth: str | None) -> str:
    return "right" if given == truth else "turned away" if not given else "misnamed" if truth else "let pass"


def right_frames(rows: list[Row], truth: list[dict[str, Any]]) -> Counter[str]:
    """Of the frames with an item in view, one counts as right if its verdict suits any item there."""
    counts = Counter[str]()
    for row in rows:
        if in_view := [item["class"] for item in truth if item["enters"] <= row["seconds"] <= item["leaves"]]:
            counts.update({"frames": 1, "right frames": answer(row["verdict"], row["label"]) in in_view})
    return counts


@click.command(help=__doc__)
@click.argument("items", type=click.Path(exists=True))
@click.argument("belts", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--stills", type=click.Path(exists=True), help="Also score the photos and whole frames with this bundle.")
@click.option("--every", default=5.0, show_default=True, help="The seconds between the whole frames that are scored.")
def main(items: str, belts: tuple[Path, ...], stills: str | None, every: float) -> None:
    total, load = Counter[str](), partial(fobor.Detector.load, throughput=True)
    with load(items) as by_items, load(stills or items) as by_stills:
        for belt in belts:
            truth = json.loads((belt / "line.json").read_text())
            rows = rows_of(by_items, belt / "line.mp4", items=True)
            counts = Counter({"items": len(truth), "rows": len(rows)})
            counts.update(
                f"items {outcome(answer(row['verdict'], row['label']), item['class'])}"
                for row, item in pairs_of(rows, truth)
            )
            if stills:
                results = zip(by_stills.predict([item["photo"] for item in truth]), truth, strict=True)
                counts.update(
                    f"stills {outcome(answer(each.verdict, each.label), item['class'])}" for each, item in results
                )
                counts.update(right_frames(rows_of(by_stills, belt / "line.mp4", every=every), truth))
            total.update(counts)
            click.echo(f"{belt.name}: {dict(counts)}")
    click.echo(f"in all: {dict(total)}")


if __name__ == "__main__":
    main()
