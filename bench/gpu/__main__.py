"""Race `fobor serve-batch` against timm with a DataLoader, then time each engine on each kind of bundle.

It needs no weights, photos or network, unless --task asks for accuracy too. With no GPU it runs the same steps on
the CPU, on few photos.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import click

import fobor
from bench.gpu.engines import contenders, time_command, time_graph
from bench.gpu.workload import ON_A_CPU, ON_A_GPU, PEER_BATCH, SMALL, Workload, write_photos
from bench.timing import FOBOR
from fobor.analysis.isolation import in_new_process
from fobor.analysis.seeded import SIGLIP_B16, SMALL_SIGLIP, seeded_model
from fobor.system.machine import gpus, usable_cores

BUNDLES: dict[str, dict[str, Any]] = {
    "default": {},
    "all-patches": {"all_patches": True},
    "fast": {"fast": True},
    "int8": {"precision": "int8"},
    "fp32": {"precision": "fp32"},
    "tta": {"tta": True},
}


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells: object) -> None:
    shown = ("" if cell is None else f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


def race(bundle: Path, vit: dict[str, Any], work: Workload, scratch: Path) -> None:
    """Each side is a new process that writes a row for each file. fobor's first run finds its cache empty.

    The sides then take turns, since one pair's ratio can be far off on a shared machine.
    """
    rows, cache = scratch / "rows.csv", scratch / "cache"
    table("files to rows", "first row, s", "all rows, s", "photos/s once running")
    for size, count in work.photos.items():
        folder = write_photos(scratch / size, size, count)
        ours = [*FOBOR, "-q", "serve-batch", bundle, folder, "-o", rows]
        shape = (PEER_BATCH[size], vit["width"], vit["depth"], vit["heads"])
        theirs = [sys.executable, "-m", "bench.gpu.peer", folder, rows, *shape]
        if not cache.exists():
            row(f"{count:,} of {size}: fobor, first run", *time_command(ours, rows, count, cache))
        ratios = []
        for _ in range(work.rounds):
            row(f"{count:,} of {size}: fobor", *(fast := time_command(ours, rows, count, cache)))
            row(f"{count:,} of {size}: timm", *(peer := time_command(theirs, rows, count, cache)))
            ratios.append((peer.first / fast.first, peer.whole / fast.whole, fast.rate / peer.rate))
        row("fobor's speed over timm's, median", *map(median, zip(*ratios, strict=True)))


def graphs(bundles: dict[str, Path], task: Path | None, work: Workload) -> bool:
    """Whether every engine ran. One that fails gets a row with its cause, and the others go on."""
    table("engine", "bundle", "precision", "graph, photos/s", "one photo, ms", "AUROC", "accuracy")
    all_ran = True
    for contender in contenders(work.device):
        for name, bundle in bundles.items():
            try:
                row(contender.name, name, *in_new_process(time_graph, contender, bundle, task, work))
            except fobor.FoborError as error:
                all_ran = False
                row(contender.name, name, f"failed: {error}")
    return all_ran


@click.command(help=__doc__)
@click.option("--photos", type=int, help="Of 500x375 pixels. Default: 49,152 on a GPU, 32 on a CPU.")
@click.option("--rounds", type=click.IntRange(1), help="Of the race. Default: 3 on a GPU, 1 on a CPU.")
@click.option("--bundle", "names", type=click.Choice(list(BUNDLES)), multiple=True, help="Time only these graphs.")
@click.option(
    "--task",
    type=click.Path(exists=True, path_type=Path),
    help="Train on real weights, and measure AUROC. It holds train/CLASS, test/known/CLASS and test/near.",
)
@click.option("--small", is_flag=True, help="Use a small ViT, to see quickly that every step runs.")
def main(photos: int | None, rounds: int | None, names: tuple[str, ...], task: Path | None, small: bool) -> None:
    work, vit = ON_A_GPU if gpus() else ON_A_CPU, SMALL_SIGLIP if small else SIGLIP_B16
    work = replace(work, rounds=rounds or work.rounds, photos=work.photos | ({SMALL: photos} if photos else {}))
    print(f"{'; '.join(map(str, gpus())) or 'No GPU'}; {usable_cores()} cores")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = scratch / "model"
        if task:
            fobor.train(task / "train", model)
        else:
            seeded_model(model, vit, work.classes, work.shots, "siglip")
        bundles = {
            name: fobor.export_bundle(model, scratch / name, **BUNDLES[name]).folder
            for name in dict.fromkeys(("default", *(names or BUNDLES)))
        }
        race(bundles["default"], vit, work, scratch)
        sys.exit(not graphs(bundles, task, work))


if __name__ == "__main__":
    main()
