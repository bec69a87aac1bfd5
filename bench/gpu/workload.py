"""How much work each measurement does, its photos, and its clock."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.photos import class_photo

SMALL, LARGE = "500x375", "4000x3000"


@dataclass(frozen=True)
class Workload:
    """`photos` counts the JPEGs of each size. The race has `rounds`, and the graph alone is timed over `batches`."""

    device: str
    rounds: int
    batches: int
    repeats: int
    classes: int
    shots: int
    photos: dict[str, int]


# fobor has up to nine batches of 256 under way. With fewer photos than that, their rows could come in one burst.
ON_A_GPU = Workload("cuda", 3, 20, 2, 10, 8, {SMALL: 49_152, LARGE: 4096})
ON_A_CPU = Workload("cpu", 1, 2, 1, 2, 4, {SMALL: 32, LARGE: 8})
# Each of timm's workers decodes a whole batch, so with larger ones its rows would come in a few long bursts.
PEER_BATCH = {SMALL: 128, LARGE: 4}
# The rest are links to these.
DISTINCT = {SMALL: 256, LARGE: 16}


def write_photos(folder: Path, size: str, count: int) -> Path:
    folder.mkdir()
    paths, distinct = [folder / f"{number:06}.jpg" for number in range(count)], min(count, DISTINCT[size])
    width, height = map(int, size.split("x"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: class_photo(n % 40, n, width, height).save(paths[n], quality=90), range(distinct)))
    for number in range(distinct, count):
        os.link(paths[number % distinct], paths[number])
    return folder


def best_rate(work: Callable[[], object], count: int, repeats: int) -> float:
    """`work` must return only once the GPU has finished."""
    rates = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        rates.append(count / (time.perf_counter() - started))
    return max(rates)
