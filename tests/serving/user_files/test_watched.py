"""Files that change while a run watches its folder."""

import os
import shutil
from pathlib import Path

import pytest

from fobor import Detector
from fobor.serving.result_file import read_rows
from tests.helpers import read_csv
from tests.platforms import replaces_an_open_file
from tests.serving.user_files.helpers import FRAMES, ROWS, add, names, save, wait_until
from tests.stored import BUNDLE, with_threshold


@pytest.mark.parametrize("in_place", [pytest.param(False, marks=replaces_an_open_file), True])
def test_an_editor_that_saves_an_old_view_loses_no_row_and_no_note(watched, in_place):
    with watched():
        view = [{"note": "mine", **row} for row in read_csv(ROWS)]
        add(3)
        wait_until(lambda: len(names()) == 4)
        save(view, path=ROWS if in_place else "new.csv")
        if not in_place:
            os.replace("new.csv", ROWS)
        add(4)
        wait_until(lambda: "4.png" in names())
    assert names() == [f"{number}.png" for number in range(5)]
    assert [row["note"] for row in read_csv(ROWS)] == ["mine"] * 3 + [""] * 2


def test_a_file_that_is_ruined_during_a_run_is_kept_and_written_again(watched):
    with watched():
        ROWS.write_text("my,own\n")
        wait_until(Path("rows.saved.csv").exists)
    assert (len(names()), Path("rows.saved.csv").read_text()) == (3, "my,own\n")


def test_a_reused_name_keeps_every_verdict(watched, serve):
    with watched():
        os.utime("in/1.png", (1, 1))
        FRAMES[5].save("in/0.png")
        wait_until(lambda: len(names()) == 4)
    FRAMES[4].save("in/0.png")
    with watched(5, resume=True):
        pass
    serve(resume=True)
    said = [(row["verdict"], row["label"]) for row in read_rows(ROWS) if Path(row["path"]) == Path("in/0.png")]
    assert ([verdict for verdict, _ in said], said[2][1], len(names())) == (["known", "unknown", "known"], "class 1", 5)


def test_a_watcher_takes_up_a_changed_bundle_and_its_rows_still_resume(watched, serve):
    bundle = Detector.load(shutil.copytree(BUNDLE, "bundle"), device="cpu")
    with watched(bundle=bundle):
        with_threshold(Path("bundle"), 99)
        wait_until(lambda: bundle.threshold == 99)
        add(3)
        wait_until(lambda: len(names()) == 4)
    rows = read_csv(ROWS)
    assert (rows[0]["verdict"], rows[3]["verdict"], rows[0]["run"] != rows[3]["run"]) == ("known", "unknown", True)
    assert (serve(bundle=bundle, resume=True).resumed, read_csv(ROWS)) == (4, rows)
