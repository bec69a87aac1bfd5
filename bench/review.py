"""`fobor review` through its page, in Chromium, with the photos' folders as the person."""

import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
from playwright.sync_api import Page, sync_playwright

from bench.photos import class_photo
from bench.teaching import linked
from bench.verdicts import FIGURES, evaluate, print_row
from fobor.bundle.bundle import Bundle
from fobor.teaching.encoding import BundleEncoder
from fobor.teaching.site import Site
from fobor.teaching.site_photos import site_photos
from fobor.teaching.suggesting import groups_of

FOLDER = click.Path(exists=True, path_type=Path)
PHOTOS = 10_000
# Notes when the page changes. An answer has taken effect once it is on the disk and the next group has been drawn.
CLOCK = """
window.clock = { shares: [], answers: [] };
addEventListener("keydown", (event) => { clock.pressed = event.timeStamp; }, true);
new MutationObserver(() => {
  const [bar, step] = ["progress[value]", ".steps [aria-current]"].map((part) => document.querySelector(part));
  if (bar && !clock.step && bar.value !== clock.shares.at(-1)) {
    clock.shares.push(bar.value);
    clock.scored = performance.now();
  }
  if (!step || step.textContent === clock.step) return;
  clock.step = step.textContent;
  requestAnimationFrame(() => clock.first && clock.answers.push(performance.now() - clock.pressed));
  const images = [...document.querySelectorAll(".tile img")];
  Promise.all(images.map((image) => image.decode())).then(() => { clock.first ??= performance.now(); });
}).observe(document, { childList: true, subtree: true });
"""


@contextmanager
def opened(bundle: Path, site: Path) -> Iterator[Page]:
    command = [sys.executable, "-m", "fobor", "review", bundle, site, "--port", "0", "--no-browser"]
    with sync_playwright() as driver, subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(900_000)
            page.add_init_script(CLOCK)
            page.goto(next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line))))
            page.wait_for_function("() => clock.first", polling=250)
            yield page
        finally:
            server.terminate()


def answer_and_apply(page: Page, classes: tuple[str, ...]) -> tuple[float, float]:
    """Each group is named after most of its photos. Gives the seconds that checking and applying take."""
    for step in range(page.locator(".steps button").count()):
        page.wait_for_selector(f'.steps [aria-current]:text-is("{step + 1}")')
        time.sleep(1)  # a person looks for at least this long
        folders = [image.get_attribute("alt").split("/")[0] for image in page.locator(".tile img").all()]
        kinds = [folder if folder in classes else "unknown" for folder in folders]
        kind = max(kinds, key=kinds.count)
        for place in (place for place, each in enumerate(kinds, 1) if each != kind):
            page.keyboard.press(str(place))
        choices = page.locator("footer").get_by_role("button", name=re.compile(f"^(Yes, )?{re.escape(kind)}$", re.I))
        if choices.count():
            page.keyboard.press(choices.get_attribute("aria-keyshortcuts").lower().replace("enter", "Enter"))
        else:
            page.keyboard.press("n")
            page.keyboard.type(kind + "\n")
    times = []
    for name in ("Check and apply", re.compile(r"^Apply \d"), "Answer some groups"):
        (button := page.get_by_role("button", name=name)).wait_for()
        times.append(time.perf_counter())
        button.click()
    return times[1] - times[0], times[2] - times[1]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("task", type=FOLDER)
@click.argument("bundle", type=FOLDER)
def verdicts(task: Path, bundle: Path) -> None:
    """Half of TASK's test photos are the site, and the rest are evaluated before and after one round."""
    with tempfile.TemporaryDirectory() as folder:
        scratch, own = Path(folder), shutil.copytree(bundle, Path(folder, "bundle"))
        for kind in ("known", "near"):
            photos = sorted(path for path in (task / "test" / kind).rglob("*") if path.is_file())
            random.Random(0).shuffle(photos)
            linked(scratch / "site", photos[::2], by_class=True)
            linked(scratch / kind, photos[1::2], by_class=True)
        print("| |", " | ".join(FIGURES), "| accuracy |\n" + "|---" * 6 + "|")
        print_row("before", evaluate(own, scratch / "known", scratch / "near"))
        with opened(own, scratch / "site") as page:
            seconds = answer_and_apply(page, Bundle.open(own).manifest.classes)
        print_row("after", evaluate(own, scratch / "known", scratch / "near"))
        print("Checking took {:.1f} s, and applying {:.1f} s.".format(*seconds))

        taught = Bundle.open(bundle)
        encoder = BundleEncoder(taught, taught.support())
        site = Site(encoder, site_photos(scratch / "site", taught.manifest.preprocessing))
        numbers, scores = site.score(encoder.offered, encoder.head, encoder.support)
        repeated, started = np.arange(PHOTOS) % len(numbers), time.perf_counter()
        groups_of(encoder, site, numbers[repeated], scores[repeated])
        print(f"Grouping those photos, repeated to {PHOTOS:,}, took {time.perf_counter() - started:.2f} s.")


@main.command()
@click.argument("bundle", type=FOLDER)
def speed(bundle: Path) -> None:
    """Time the page on 10,000 generated photos. BUNDLE's classes should be the first kinds of `bench.photos`."""
    with tempfile.TemporaryDirectory() as folder:
        own = shutil.copytree(bundle, Path(folder, "bundle"))
        kinds = (*(classes := Bundle.open(own).manifest.classes), "other 1", "other 2")
        for number in range(PHOTOS):
            (target := Path(folder, "site", kinds[number % len(kinds)])).mkdir(parents=True, exist_ok=True)
            class_photo(number % len(kinds), 100_000 + 7919 * number, 96, 72).save(target / f"{number}.jpg", quality=95)
        with opened(own, Path(folder, "site")) as page:
            seconds = answer_and_apply(page, classes)
            clock = page.evaluate("clock")
    print(f"The progress bar moved {len(clock['shares'])} times, last to {max(clock['shares']):.0%}.")
    print(f"The first group's photos showed {(clock['first'] - clock['scored']) / 1000:.2f} s after that.")
    answers = clock["answers"][:15]
    print(f"Of {len(answers)} answers, the median took {np.median(answers):.0f} ms and the slowest {max(answers):.0f}.")
    print("Checking took {:.1f} s, and applying {:.1f} s.".format(*seconds))


if __name__ == "__main__":
    main()
