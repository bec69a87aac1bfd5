"""Score the same photos with one bundle on each platform and from each example, and print how they agree, as Markdown.

Set up Arm and Windows with scripts/platforms.sh, and the examples as
examples/README.md says. Each one's rows are kept in OUTPUT and used again, since emulating Arm takes many minutes.
"""

import csv
import subprocess
import sys
from pathlib import Path

import click
import numpy as np

from fobor.bundle.bundle import Bundle
from fobor.inputs.photos.walk import Walk

ROOT = Path(__file__).parents[1]
# A Python with an engine of fobor's, or an example program.
FOBORS = {
    "x86": (sys.executable, "onnxruntime"),
    "openvino": (sys.executable, "openvino"),
    "arm": (ROOT / ".venv-arm/run-python", "onnxruntime"),
    "windows": (ROOT / ".venv-windows/run-python", "onnxruntime"),
}
EXAMPLES = {"cpp": [ROOT / "examples/cpp/build/score"], "node": ["node", ROOT / "examples/node/score.js"]}


def spread_over(folder: Path, count: int) -> list[str]:
    """Evenly spaced photos, so that every class has its share."""
    paths = list(Walk([str(folder)]))
    return [paths[row] for row in np.unique(np.linspace(0, len(paths) - 1, count).astype(int))]


def rows_of(name: str, bundle: Path, photos: list[str], kept: Path) -> list[dict[str, str]]:
    """A row for each photo, in their order."""
    if name in FOBORS:
        python, engine = FOBORS[name]
        options = ["--device", "cpu", "--engine", engine, "-o", kept, "--resume"]
        subprocess.run([python, "-m", "fobor", "serve-batch", bundle, *photos, *options], check=True, stdout=sys.stderr)
    elif not kept.exists():
        kept.write_bytes(b"path\tlabel\tscore\tverdict\n" + subprocess.check_output([*EXAMPLES[name], bundle, *photos]))
    with kept.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, delimiter="," if name in FOBORS else "\t")
        by_path = {row["path"].replace("\\", "/"): row for row in rows}
    return [by_path[path] for path in photos]


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.argument("task", type=click.Path(exists=True, path_type=Path))
@click.argument("output", type=click.Path(path_type=Path))
@click.option("--photos", "count", default=200, show_default=True, help="Half are known, and half near unknown.")
@click.option("--on", default=",".join([*FOBORS, *EXAMPLES]), show_default=True, help="The first is the reference.")
def main(bundle: Path, task: Path, output: Path, count: int, on: str) -> None:
    photos = [path for part in ("known", "near") for path in spread_over(task / "test" / part, count // 2)]
    output.mkdir(parents=True, exist_ok=True)
    print("| on | same verdict | same label | score's mean difference | largest |\n" + "|---" * 5 + "|")
    revision, reference = Bundle.open(bundle).revision, None
    for name in on.split(","):
        rows = rows_of(name, bundle, photos, output / f"{revision}-{task.name}-{count}-{name}.csv")
        reference = reference or rows
        pairs = list(zip(rows, reference, strict=True))
        same = [f"{sum(a[field] == b[field] for a, b in pairs)} of {len(pairs)}" for field in ("verdict", "label")]
        gaps = np.abs([float(a["score"]) - float(b["score"]) for a, b in pairs])
        print(f"| {name} | {' | '.join(same)} | {gaps.mean():.2g} | {gaps.max():.2g} |", flush=True)


if __name__ == "__main__":
    main()
