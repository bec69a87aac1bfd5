"""Clocks for the benchmarks."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import click
import psutil

FOBOR = [sys.executable, "-m", "fobor"]

# Takes the paths of photos and gives a row for each.
Loop = Callable[[list[str]], object]


class Cost(NamedTuple):
    """`megabytes` is the peak resident size of a process and its children together."""

    seconds: float
    megabytes: float


def show(what: str, ours: float, theirs: float, unit: str) -> None:
    print(f"| {what} | {ours:.4g} {unit} | {theirs:.4g} | {ours / theirs:.2f} |", flush=True)


def turns(contenders: Mapping[str, tuple[Loop, list[str]]], rounds: int) -> dict[str, list[float]]:
    """The photos a second of each in each round, as they take turns."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (work, paths) in contenders.items():
            started = time.perf_counter()
            work(paths)
            rates[name].append(len(paths) / (time.perf_counter() - started))
    return rates


def race(contenders: Mapping[str, tuple[Loop, list[str]]], rounds: int) -> dict[str, float]:
    """The best photos a second of each."""
    return {name: max(rates) for name, rates in turns(contenders, rounds).items()}


def command(*arguments: object) -> Cost:
    started, sizes, ended = time.perf_counter(), [0], threading.Event()
    run = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL)

    def sample() -> None:
        while not ended.wait(0.25):
            with suppress(psutil.Error):
                parent = psutil.Process(run.pid)
                sizes.append(sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True))))

    threading.Thread(target=sample, daemon=True).start()
    failed = run.wait()
    ended.set()
    if failed:
        raise click.ClickException(f"{arguments} failed")
    return Cost(time.perf_counter() - started, max(sizes) / 1e6)
