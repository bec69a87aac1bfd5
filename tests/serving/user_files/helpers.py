"""Ways to add photos to the folder that `serve` scores, and to read and edit what it writes."""

import csv
import os
import time
from pathlib import Path

from fobor.serving.result_file import read_rows
from tests.stored import frames

FRAMES = frames(9)
ROWS = Path("rows.csv")


def add(*numbers):
    for number in numbers:
        FRAMES[number].save(f"in/{number}.png")


def save(rows, names=None, path=ROWS, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, names or list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def names(path=ROWS):
    return [os.path.basename(row["path"]) for row in read_rows(Path(path))]


def verdicts_of(path):
    return [row["verdict"] for row in read_rows(ROWS) if Path(row["path"]) == Path(path)]


def filed():
    return sorted(path.relative_to("sorted").as_posix() for path in Path("sorted").rglob("*.png"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
