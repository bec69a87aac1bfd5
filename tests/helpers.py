"""What several test files use."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from bench.photos import class_photo

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
FOBOR = [sys.executable, "-m", "fobor"]
CLASSES = ("bolts", "nuts", "washers")


def shared(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"the reference data {'/'.join(parts)} is not beside this checkout")
    return path


def photo(label, number=0):
    return class_photo(label, number, 96, 72)


def write_photos(folder, label, numbers, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:03}{suffix}" for number in numbers]
    for number, path in zip(numbers, paths, strict=True):
        photo(label, number).save(path)
    return paths


def write_classes(root, names=CLASSES, numbers=range(8)):
    for label, name in enumerate(names):
        write_photos(root / name, label, numbers)
    return root


def read_csv(path):
    with open(path, newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def run_python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
