"""Run the engines' tests, then time each engine, bundle and decoder beside timm's ViT-B/16, and print the targets.

It needs no weights, photos or network, unless --task asks for accuracy too. With no GPU it runs the same steps on
the CPU, on few photos, and judges no target.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import click

import fobor
from bench.gpu import engines
from bench.gpu.engines import Contender, GraphFigures
from bench.gpu.fp8 import time_linear_layers
from bench.gpu.peer import time_peer
from bench.gpu.workload import ON_A_CPU, ON_A_GPU, SMALL, Workload, write_photos
from fobor.analysis.isolation import in_new_process
from fobor.analysis.seeded import SIGLIP_B16, SMALL_SIGLIP, seeded_model
from fobor.system.machine import gpus, usable_cores

DEFAULT, EXACT, TTA = "default", "--precision fp32", "--tta"
BUNDLES: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "--all-patches": {"all_patches": True},
    "--fast": {"fast": True},
    "--precision int8": {"precision": "int8"},
    EXACT: {"precision": "fp32"},
    TTA: {"tta": True},
}


def table(*header: str) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells: object) -> None:
    shown = ("" if cell is None else f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(shown)} |", flush=True)


@dataclass
class Run:
    """Each step prints a table. A measurement that fails is a row with its cause, and the others go on."""

    work: Workload
    vit: dict[str, Any]
    task: Path | None
    scratch: Path
    folders: dict[str, Path]
    bundles: dict[str, Path] = field(default_factory=dict)
    failures: int = 0

    def attempt(self, name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except fobor.FoborError as error:
            self.failures += 1
            row(name, f"failed: {error}")
            return None

    def export(self, model: Path) -> None:
        for number, (name, options) in enumerate(BUNDLES.items()):
            if bundle := self.attempt(name, fobor.export_bundle, model, self.scratch / f"{number}.bundle", **options):
                self.bundles[name] = bundle.folder
        if DEFAULT not in self.bundles:
            raise click.ClickException("the default bundle could not be exported.")

    def graphs(self, contenders: Iterable[Contender]) -> dict[tuple[Contender, str], GraphFigures]:
        table("engine, bundle", "precision", "graph, photos/s", "one photo, ms", "AUROC", "accuracy")
        found = {}
        for contender in contenders:
            for name, bundle in self.bundles.items():
                label, job = f"{contender.name}, {name}", (engines.time_graph, contender, bundle, self.task, self.work)
                if figures := self.attempt(label, in_new_process, *job):
                    found[contender, name] = figures
                    row(label, figures.precision, figures.rate, figures.latency_ms, figures.auroc, figures.accuracy)
        return found

    def files(self, contenders: Iterable[Contender]) -> dict[str, float]:
        """Gives timm's best rate on each size."""
        table("once warm, photos/s", "timm's model alone", *(f"{size} files to rows" for size in self.folders))
        jobs = {each.name: (engines.time_files, each, self.bundles[DEFAULT]) for each in contenders}
        for name, job in (jobs | {"timm": (time_peer, self.vit)}).items():
            ways = self.attempt(name, in_new_process, *job, self.folders, self.work) or {}
            for way, rates in ways.items():
                row(way, rates.get("graph"), *(rates[size] for size in self.folders))
        return {size: max(rates[size] for rates in ways.values()) for size in self.folders} if ways else {}

    def commands(self) -> dict[str, tuple[float, float]]:
        """Gives the seconds to the first row and the rate on each size, with the cache warm."""
        table("`fobor serve-batch` with no flags", "first row, s", "all rows, s", "photos/s, start-up included")
        found = {}
        for size, cache in [(SMALL, "empty"), *((size, "warm") for size in self.folders)]:
            label, job = f"{size}, {cache} cache", (self.bundles[DEFAULT], self.folders[size], self.scratch / "cache")
            if seconds := self.attempt(label, engines.time_command, *job):
                row(label, *seconds, rate := self.work.photos[size] / seconds[1])
                if cache == "warm":
                    found[size] = seconds[0], rate
        return found

    def kernels(self, contender: Contender) -> None:
        table(f"{contender.name}'s kernels, for one batch", "calls", "ms")
        for cells in self.attempt("all", in_new_process, engines.kernel_times, contender, self.bundles[DEFAULT]) or ():
            row(*cells)

    def fp8(self) -> None:
        table("a linear layer, for one batch", "fp16, ms", "FP8, ms")
        for name, times in (self.attempt("all", in_new_process, time_linear_layers, self.vit, self.work) or {}).items():
            row(name, *times)

    def targets(
        self, graphs: dict[tuple[Contender, str], GraphFigures], peer: dict[str, float], commands: dict[str, Any]
    ) -> None:
        def target(name: str, value: float | None, is_met: Callable[[float], bool]) -> None:
            judged = self.work.device == "cuda" and self.vit == SIGLIP_B16
            verdict = "not measured" if value is None else "met" if is_met(value) else "missed"
            row(name, value, verdict if judged else "not judged")

        table("target on an H100", "result", "")
        for size in self.folders:
            ratio = commands[size][1] / peer[size] if size in commands and peer else None
            target(f"{size} files to rows with no flags, 4 times timm's best", ratio, lambda value: value >= 4)
        rates = {contender: figures.rate for (contender, name), figures in graphs.items() if name == DEFAULT}
        auto = next(iter(rates), None)
        default, exact, tta = (graphs.get((auto, name)) for name in (DEFAULT, EXACT, TTA))
        target("the default graph at 18,000 photos/s", default and default.rate, lambda value: value >= 18_000)
        loss = exact.auroc - default.auroc if default and exact and self.task else None
        target("its AUROC within 0.5 of float32's", loss, lambda value: value <= 0.5)
        target("the first row within 5 s", commands.get(SMALL, [None])[0], lambda value: value <= 5)
        target(
            "TTA at most 4.2 times the cost", default and tta and default.rate / tta.rate, lambda value: value <= 4.2
        )
        print(f"\nIn the table's order: {', '.join(contender.name for contender in rates)}.")
        print(f"Fastest first: {', '.join(each.name for each in sorted(rates, key=rates.get, reverse=True))}.")


@click.command(help=__doc__)
@click.option("--photos", type=int, help="Of 500x375 pixels. Default: 24,576 on a GPU, 16 on a CPU.")
@click.option(
    "--task",
    type=click.Path(exists=True, path_type=Path),
    help="Train on real weights, and measure AUROC. It holds train/CLASS, test/known/CLASS and test/near.",
)
@click.option("--backbone", help="For --task: a ViT-B/16, such as local-dir:FOLDER. Default: train's own.")
@click.option("--small", is_flag=True, help="Use a small ViT, to see quickly that every step runs.")
@click.option("--skip-tests", is_flag=True)
def main(photos: int | None, task: Path | None, backbone: str | None, small: bool, skip_tests: bool) -> None:
    if backbone and not task:
        raise click.UsageError("--backbone is for --task.")
    work, vit = ON_A_GPU if gpus() else ON_A_CPU, SMALL_SIGLIP if small else SIGLIP_B16
    work = replace(work, photos=work.photos | ({SMALL: photos} if photos else {}))
    tests = [sys.executable, "-m", "pytest", "-q", "tests/runtime/engines"]
    failed = not skip_tests and subprocess.run(tests, cwd=Path(__file__).parents[2]).returncode
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folders = {size: write_photos(scratch / size, size, count) for size, count in work.photos.items()}
        run = Run(work, vit, task, scratch, folders)
        if task:
            run.export(
                fobor.train(task / "train", scratch / "model", **({"backbone": backbone} if backbone else {})).folder
            )
        else:
            run.export(seeded_model(scratch / "model", vit, work.classes, work.shots, "siglip"))
        counts = " and ".join(f"{count:,} photos of {size}" for size, count in work.photos.items())
        print(f"\n{', '.join(gpu.name for gpu in gpus()) or 'No GPU'}; {usable_cores()} cores; {counts}")
        contenders = engines.contenders(work.device)
        graphs = run.graphs(contenders)
        peer, commands = run.files(contenders), run.commands()
        if timed := [(figures.rate, each) for (each, bundle), figures in graphs.items() if bundle == DEFAULT]:
            run.kernels(max(timed)[1] if gpus() else contenders[-1])  # on a CPU the profiler sees only torch
        run.fp8()
        run.targets(graphs, peer, commands)
    sys.exit(bool(failed or run.failures))


if __name__ == "__main__":
    main()
