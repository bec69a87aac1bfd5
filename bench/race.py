"""Time bundles from files to rows, beside the first of them and beside a ViT-B/16 on stock runtimes.

Contenders take turns within one run, and each keeps its best. Run nothing else meanwhile.
"""

import tempfile
from pathlib import Path

import click

from bench.peers import Peers
from bench.speed import serving
from bench.timing import race
from fobor.inputs.photos.walk import Walk


@click.command(help=__doc__)
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.argument("bundles", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--rounds", default=3, show_default=True)
def main(photos: Path, bundles: tuple[Path, ...], rounds: int) -> None:
    paths = list(Walk(photos))
    with tempfile.TemporaryDirectory() as scratch:
        stock, ours = Peers(Path(scratch), paths), {str(bundle): (serving(bundle), paths) for bundle in bundles}
        peers = {"stock OpenVINO": stock.openvino(int8=False), "open_clip bf16": stock.open_clip("bf16")}
        rates = race(ours | {name: (loop, paths[: len(paths) // 4]) for name, loop in peers.items()}, rounds)
    print("| | photos/s | over the first | over stock OpenVINO |\n|---|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / rates[str(bundles[0])]:.2f} | {rate / rates['stock OpenVINO']:.2f} |")


if __name__ == "__main__":
    main()
