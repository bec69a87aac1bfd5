"""Which photos a resumed run scores again."""

import os
import shutil
from pathlib import Path

import pytest

from fobor import FoborError
from fobor.runtime.results import DecisionRule
from fobor.serving.scoring import run_id
from fobor.serving.stamps import stamp_of
from tests.platforms import needs_links
from tests.serving.user_files.helpers import FRAMES, ROWS, add, names, verdicts_of
from tests.stored import BUNDLE, with_threshold


def test_results_of_the_first_release_still_resume(detector, serve):
    assert run_id(detector.bundle, DecisionRule(detector.bundle.manifest, 2, 0.1)) == "r839511478fc"
    old = f"in/0.png,known,class 0,1.2,90.0,,rabb27b33b0a,{stamp_of('in/0.png')}"
    ROWS.write_text(f"path,verdict,label,score,percentile,error,run,stamp\n{old}\nin/1.png,known,class 1,1")
    assert (serve(resume=True).resumed, names()) == (1, ["0.png", "1.png", "2.png"])
    assert Path("rows.unfinished.txt").read_text() == "in/1.png,known,class 1,1"


def test_another_photo_of_the_same_size_is_scored(serve):
    for number in (0, 2):
        FRAMES[number].save("in/same.bmp")
        os.utime("in/same.bmp", (number, number))
        serve(resume=True)
    assert verdicts_of("in/same.bmp") == [
        "known",
        "unknown",
    ]


def test_rows_of_another_threshold_are_not_resumed(serve):
    serve()
    before = ROWS.read_bytes()
    with_threshold(Path(shutil.copytree(BUNDLE, "bundle")), 99)
    with pytest.raises(FoborError, match="another bundle, threshold"):
        serve(bundle="bundle", resume=True, device="cpu")
    assert ROWS.read_bytes() == before


def test_a_photo_that_is_put_back_gets_the_last_word(serve):
    serve()
    shutil.copy2("in/0.png", "kept.png")
    FRAMES[5].save("in/0.png")
    serve(resume=True)
    shutil.copy2("kept.png", "in/0.png")
    serve(resume=True)
    assert verdicts_of("in/0.png") == [
        "known",
        "unknown",
        "known",
    ]


def test_parquet_gets_each_row_once_though_photos_are_twins_or_its_journal_is_left(serve, monkeypatch):
    pytest.importorskip("pyarrow")
    unlink = Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda path, **how: path.suffix == ".jsonl" or unlink(path, **how))
        serve("rows.parquet")
    assert os.path.exists("rows.parquet.partial.jsonl")
    shutil.copytree("in", "twins")
    assert serve("rows.parquet", ["in", "twins"], resume=True).resumed == 3
    assert names("rows.parquet") == ["0.png", "1.png", "2.png"] * 2


@pytest.mark.parametrize(("first", "second"), [(".", "in"), ("in", "."), ("a/b", "."), (".", "a/b"), ("a", "a/b")])
def test_resuming_from_another_folder_gives_one_row_a_photo(serve, tmp_path, first, second):
    os.makedirs("a/b")
    os.chdir(first)
    serve(tmp_path / ROWS, os.path.relpath(tmp_path / "in"))
    os.chdir(tmp_path)
    add(3)
    os.chdir(second)
    assert serve(tmp_path / ROWS, os.path.relpath(tmp_path / "in"), resume=True).resumed == 3
    assert names(tmp_path / ROWS) == ["0.png", "1.png", "2.png", "3.png"]


@needs_links
def test_resuming_through_a_link_or_after_a_move(serve):
    serve()
    os.symlink("in", "linked")
    assert serve(paths="linked", resume=True).verdicts.total() == 3
    os.mkdir("moved")
    for name in ("in", ROWS):
        shutil.move(name, "moved")
    os.chdir("moved")
    assert (serve(resume=True).resumed, len(names())) == (3, 3)


def test_the_same_names_in_another_folder_are_other_photos(serve, tmp_path):
    os.mkdir("other")
    FRAMES[4].save("other/0.png")
    for folder in ("in", "other"):
        os.chdir(tmp_path / folder)
        serve(tmp_path / ROWS, ".", resume=True)
    assert names(tmp_path / ROWS) == ["0.png", "1.png", "2.png", "0.png"]
