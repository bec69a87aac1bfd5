"""How long `train` and `export` take together, beside `serve-batch` of the same photos. Run nothing else meanwhile.

Each round starts with an empty cache, as a first run does once the weights are downloaded. The scout passes most
training photos alone, which makes that `serve-batch` unusually quick, so a bundle with --no-scout is timed too.
"""

import os
import tempfile
from pathlib import Path

import click
import numpy as np

from bench.verdicts import fobor, print_row


@click.command(help=__doc__)
@click.argument("folders", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--rounds", default=3, show_default=True)
def main(folders: tuple[Path, ...], rounds: int) -> None:
    print("| classes | train, s | export, s | serve-batch, s | ratio | with no scout, s | ratio |\n" + "|---" * 7 + "|")
    for folder in folders:
        rows, kept = list[list[float]](), tempfile.TemporaryDirectory()
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["FOBOR_CACHE"], model, bundle = (
                    f"{scratch}/{name}" for name in ("cache", "model", "bundle")
                )
                train = fobor("-q", "train", folder, "-o", model)[1]
                export = fobor("-q", "export", model, "-o", bundle)[1]
                serve = fobor("-q", "serve-batch", bundle, folder, "-o", "-")[1]
                if not rows:
                    fobor("-q", "export", model, "-o", f"{kept.name}/plain", "--no-scout")
                plain = fobor("-q", "serve-batch", f"{kept.name}/plain", folder, "-o", "-")[1]
            rows.append([train, export, serve, (train + export) / serve, plain, (train + export) / plain])
        print_row(str(folder), np.median(rows, 0).tolist())


if __name__ == "__main__":
    main()
