"""The CPU time of starting fobor in this checkout and in another one. The two take turns, on the tests' tiny bundle."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import click

HERE = Path(__file__).parents[1]
TINY = HERE / "tests" / "fixtures" / "format-2"
ROWS = ["-o", "rows.csv", "--overwrite"]
JOBS = {
    "import fobor": ["-c", "import fobor"],
    "fobor --help": ["-m", "fobor", "--help"],
    "serve-batch of one photo": ["-m", "fobor", "serve-batch", TINY / "bundle", TINY / "photos/first.png", *ROWS],
}


def cpu_seconds(checkout: Path, arguments: list[str | Path], scratch: str) -> float:
    """Of the command and of the workers that it has waited for."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"PYTHONPATH": str(checkout), "FOBOR_CACHE": scratch, "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([sys.executable, *arguments], cwd=scratch, env=environment, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@click.command(help=__doc__)
@click.argument("other", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--turns", default=5, show_default=True, help="The least time of this many runs is given.")
def main(other: Path, turns: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for job, arguments in JOBS.items():
            times = [[cpu_seconds(checkout, arguments, scratch) for checkout in (other, HERE)] for _ in range(turns)]
            theirs, ours = map(min, zip(*times, strict=True))
            click.echo(f"{job}: other {theirs:.3f} s, this {ours:.3f} s")


if __name__ == "__main__":
    main()
