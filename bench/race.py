"""Time bundles from files to rows, beside the default encoder on stock runtimes.

On a CPU with VNNI the fastest of those is OpenVINO's int8.
Contenders take turns within one run. Rates are medians over the rounds, and so are their ratios. Run nothing else
meanwhile. The first run converts the peer's encoder, which takes minutes, and keeps it in the cache.
"""

from pathlib import Path

import click
import numpy as np

from bench.peers import Peers
from bench.speed import serving
from bench.timing import turns
from bench.verdicts import OPEN_SET, print_row
from fobor.inputs.photos.walk import Walk
from fobor.system import cache

FOLDER = click.Path(exists=True, path_type=Path)
PEER = "OpenVINO int8"


def sample(folder: Path, count: int) -> list[str]:
    paths = list(Walk(folder))
    return paths[:: max(1, len(paths) // count)][:count]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("photos", type=FOLDER)
@click.argument("bundles", type=FOLDER, nargs=-1, required=True)
@click.option("--count", default=48, show_default=True, help="Photos a turn.")
@click.option("--rounds", default=3, show_default=True)
def kinds(photos: Path, bundles: tuple[Path, ...], count: int, rounds: int) -> None:
    """Several bundles and all the peers, on one folder of photos."""
    paths = sample(photos, count)
    stock, loops = Peers(cache.section("peers"), paths), {bundle.name: serving(bundle) for bundle in bundles}
    loops |= {PEER: stock.openvino(int8=True), "OpenVINO": stock.openvino(int8=False)}
    loops["ONNX Runtime int8"] = stock.onnxruntime(int8=True)
    rates = turns({name: (loop, paths) for name, loop in loops.items()}, rounds)
    print(f"| | photos/s | over {PEER} |\n|---|---|---|")
    for name, own in rates.items():
        print(f"| {name} | {np.median(own):.1f} | {np.median(np.divide(own, rates[PEER])):.2f} |")


@main.command()
@click.argument("folder", type=FOLDER)
@click.argument("bundles", type=FOLDER)
@click.argument("plain", type=FOLDER)
@click.option("--tasks", "names", default=",".join(OPEN_SET), show_default=True)
@click.option("--count", default=16, show_default=True, help="Photos a turn. The known ones are six times as many.")
@click.option("--rounds", default=3, show_default=True)
def tasks(folder: Path, bundles: Path, plain: Path, names: str, count: int, rounds: int) -> None:
    """Each task's bundle from `bench.verdicts`, on that task's photos. PLAIN is any bundle with --no-scout."""
    stock, rows = Peers(cache.section("peers"), sample(folder / names.split(",")[0] / "test", 32)), []
    others = {
        PEER: stock.openvino(int8=True),
        "ONNX Runtime int8": stock.onnxruntime(int8=True),
        "no scout": serving(plain),
    }
    ratios = " | ".join(f"over {name}" for name in others)
    print(f"| task | known photos/s | {ratios} | unknown photos, over no scout |\n" + "|---" * 6 + "|")
    for name in names.split(","):
        ours, test = serving(bundles / f"{name}.bundle"), folder / name / "test"
        # The share of known photos that leave early takes many photos to measure.
        loops = {"known": (ours, sample(test / "known", 6 * count)), "unknown": (ours, sample(test / "near", count))}
        loops |= {other: (loop, sample(test / "known", count)) for other, loop in others.items()}
        known, unknown, *rest = map(np.array, turns(loops, rounds).values())
        rows.append(np.median([known, *(known / each for each in rest), unknown / rest[-1]], 1).tolist())
        print_row(name, rows[-1], 2)
    print_row("mean", np.mean(rows, 0).tolist(), 2)


if __name__ == "__main__":
    main()
