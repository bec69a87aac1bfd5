"""A result file and a sorted folder belong to their user. These tests need no torch."""

import csv
import json
import os
import shutil
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fobor import Detector, FoborError, serve_batch
from fobor.inputs.datasets.naming import folder_name
from fobor.runtime.results import DecisionRule
from fobor.serving import result_file, sorting, watching
from fobor.serving.result_file import read_rows
from fobor.serving.scoring import run_id
from fobor.serving.stamps import stamp_of
from tests.helpers import read_csv
from tests.platforms import needs_links, replaces_an_open_file
from tests.stored import BUNDLE, frames, with_threshold

FRAMES = frames(9)
ROWS = Path("rows.csv")


@pytest.fixture(scope="module")
def detector():
    with Detector.load(BUNDLE, device="cpu") as loaded:
        yield loaded


def add(*numbers):
    for number in numbers:
        FRAMES[number].save(f"in/{number}.png")


@pytest.fixture
def serve(detector, tmp_path, monkeypatch):
    """In a folder where in/ holds 0.png of class 0, 1.png of class 1, and 2.png, which is unknown."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    add(0, 1, 2)
    return lambda output=ROWS, paths="in", bundle=detector, **options: serve_batch(bundle, paths, output, **options)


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


def test_results_of_the_first_release_still_resume(detector, serve):
    assert run_id(detector.bundle, DecisionRule(detector.bundle.manifest, 2, 0.1)) == "r839511478fc"
    old = f"in/0.png,known,class 0,1.2,90.0,,rabb27b33b0a,{stamp_of('in/0.png')}"
    ROWS.write_text(f"path,verdict,label,score,percentile,error,run,stamp\n{old}\nin/1.png,known,class 1,1")
    assert (serve(resume=True).resumed, names()) == (1, ["0.png", "1.png", "2.png"])
    assert Path("rows.unfinished.txt").read_text() == "in/1.png,known,class 1,1"


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "dialect",
    [{}, {"delimiter": ";", "encoding": "utf-8-sig"}, {"quoting": csv.QUOTE_ALL, "lineterminator": "\n"}],
)
def test_added_columns_and_rows_survive_as_they_were_saved(serve, first, dialect):
    serve()
    rows = [row | {"Note": f'=see "{n}",\nagain'} for n, row in enumerate(read_csv(ROWS))]
    if "delimiter" in dialect:
        rows = [row | {"score": row["score"].replace(".", ",")} for row in rows]
    save([*rows[::-1], {}, {"path": "checked by Ann"}], list(rows[0])[:: -1 if first else 1], **dialect)
    ROWS.write_bytes(saved := ROWS.read_bytes().rstrip())
    ROWS.chmod(0o600)
    mode = ROWS.stat().st_mode
    add(3)
    assert serve(resume=True).resumed == 3
    assert ROWS.read_bytes().startswith(saved)
    assert (names(), ROWS.stat().st_mode) == (["2.png", "1.png", "0.png", "3.png"], mode)
    assert (";90,0;" in ROWS.read_text()) == ("delimiter" in dialect)
    assert serve(resume=True).resumed == 4


@pytest.mark.parametrize(("old", "new"), [(b"\r\n", b"\r"), (b",", b", "), (b",-", ",\N{MINUS SIGN}".encode())])
def test_other_line_ends_spaces_and_minus_signs(serve, old, new):
    serve()
    scores = [row["score"] for row in read_rows(ROWS)]
    assert old in ROWS.read_bytes()
    ROWS.write_bytes(saved := ROWS.read_bytes().replace(old, new))
    add(3)
    assert (serve(resume=True).resumed, ROWS.read_bytes().startswith(saved), len(names())) == (3, True, 4)
    assert [row["score"] for row in read_rows(ROWS)][:3] == scores


@needs_links
@replaces_an_open_file
def test_a_file_that_is_saved_while_its_rows_are_filed_is_read_again(serve, monkeypatch):
    serve()
    rows = [{"note": "mine", **row} for row in read_csv(ROWS)]
    add(3)
    link = sorting.MODES["link"]

    def link_and_save(source, target):
        if source.name == "2.png":
            save(rows, path="new.csv")
            os.replace("new.csv", ROWS)
        link(source, target)

    monkeypatch.setitem(sorting.MODES, "link", link_and_save)
    serve(resume=True, sort_into="sorted", sort_mode="link")
    assert [(row["note"], row["path"]) for row in read_csv(ROWS)] == [
        ("mine" * (n < 3), f"in/{n}.png") for n in range(4)
    ]


def test_a_correction_holds_though_an_outdated_row_is_sorted_below_it(serve):
    serve()
    FRAMES[5].save("in/0.png")
    serve(resume=True)
    *earlier, current = read_csv(ROWS)
    save([current | {"verdict": "known", "label": "class 1"}, *earlier])
    assert (serve(resume=True, sort_into="sorted").resumed, len(names())) == (3, 4)
    assert filed() == ["known/class 1/0.png", "known/class 1/1.png", "unknown/2.png"]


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


def test_a_title_an_unheaded_note_and_a_last_remark_survive(serve):
    serve()
    ROWS.write_text(saved := "Line 2, Monday\n" + ROWS.read_text().rstrip() + ",odd one\nall checked")
    FRAMES[3].save("in/2.png")
    serve(resume=True)
    assert ROWS.read_text().startswith(saved + f"\nin{os.sep}2.png,known")


@pytest.mark.parametrize("edit", [{"note": "scratched"}, {"verdict": "unknown"}, {"label": "class 1"}])
def test_an_edited_row_outlives_its_photo(serve, edit):
    serve()
    rows = [{"note": "", **row} for row in read_csv(ROWS)]
    save([rows[0] | edit, *rows[1:]])
    for number in range(3):  # as a copy to another disk does
        os.utime(f"in/{number}.png", (1, 1))
    serve(resume=True, sort_into="sorted")
    assert (read_csv(ROWS)[0], names(), len(filed())) == (rows[0] | edit, ["0.png", "1.png", "2.png"], 3)
    FRAMES[5].save("in/0.png")
    for _ in range(2):
        serve(resume=True)
        assert (read_csv(ROWS)[0], names()) == (rows[0] | edit, ["0.png", "1.png", "2.png", "0.png"])


def test_overwrite_keeps_a_copy_of_edits_only(serve):
    serve()
    serve(overwrite=True)
    assert sorted(os.listdir()) == ["in", "rows.csv"]
    save([row | {"note": "mine"} for row in read_csv(ROWS)])
    serve(overwrite=True)
    assert ("note" in read_csv(ROWS)[0], read_csv("rows.edited.csv")[0]["note"]) == (False, "mine")


def test_notes_in_json_lines(serve):
    serve(output := Path("rows.jsonl"))
    rows = [{"notes": ["é", n], **json.loads(line)} for n, line in enumerate(output.read_text().splitlines())]
    output.write_text(saved := "\n".join(map(json.dumps, [*rows, {"by": "Ann"}])))
    add(3)
    serve(output, resume=True)
    assert (output.read_text().startswith(saved), len(names(output))) == (True, 4)


def test_notes_in_parquet_keep_their_type_and_their_rows(serve):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    serve("rows.parquet")
    seen = pa.array([None, 5, 7], pa.timestamp("ms"))
    pq.write_table(pq.read_table("rows.parquet").append_column("seen", seen), "rows.parquet")
    FRAMES[3].save("in/0.png")
    for _ in range(2):
        serve("rows.parquet", resume=True)
        assert names("rows.parquet") == ["0.png", "1.png", "2.png", "0.png"]
        assert pq.read_table("rows.parquet")["seen"].to_pylist() == [*seen.to_pylist(), None]


@pytest.mark.parametrize("classes", [("001", "002"), ("01", "1")])
def test_what_a_person_or_a_spreadsheet_respells_is_understood(serve, detector, classes, monkeypatch):
    monkeypatch.setattr(detector.rule, "classes", classes)
    serve(sort_into="sorted")
    before = filed()
    save([row | {"label": int(row["label"]), "verdict": f"{row['verdict'].title()} "} for row in read_csv(ROWS)])
    saved = ROWS.read_bytes()
    assert serve(resume=True, sort_into="sorted").verdicts == {"known": 2, "unknown": 1}
    assert (filed(), ROWS.read_bytes()) == (before, saved)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",unknown,", ",bad,", 'the verdict in row 4 of rows.csv is "bad"'),
        ("class 1", "02-Jan", 'the label in row 3 of rows.csv is "02-Jan"'),
        (",1.33", ",1.335.", "the score in row 3"),
        (",stamp", ",stump", 'no column "stamp"'),
        ("class 1", '"class 1', "row 3 .* quote that is not closed"),
    ],
)
def test_a_cell_that_can_not_be_understood_is_named(serve, old, new, message):
    serve()
    ROWS.write_text(saved := ROWS.read_text().replace(old, new))
    with pytest.raises(FoborError, match=message):
        serve(resume=True, sort_into="sorted")
    assert (ROWS.read_text(), os.path.exists("sorted")) == (saved, False)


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


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def watched(serve, monkeypatch):
    for module, name in ((watching, "POLL_SECONDS"), (watching, "SETTLE_SECONDS"), (result_file, "SAVE_SECONDS")):
        monkeypatch.setattr(module, name, 0.05)

    @contextmanager
    def watch(rows=3, **options):
        stop = threading.Event()
        (run := threading.Thread(target=serve, kwargs={"watch": True, "stop": stop, **options})).start()
        try:
            wait_until(lambda: ROWS.exists() and len(names()) == rows)
            yield
        finally:
            stop.set()
            run.join()

    return watch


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


@pytest.mark.parametrize("moment", ["append", "copy"])
def test_a_photo_replaced_before_it_is_filed_waits_for_its_own_verdict(serve, monkeypatch, moment):
    owner, name = (result_file.ResultFile, "__call__") if moment == "append" else (sorting.shutil, "copy2")
    original = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: (FRAMES[5].save("in/0.png"), original(*arguments))[1])
        serve(sort_into="sorted")
    assert filed() == ["known/class 1/1.png", "unknown/2.png"]
    serve(resume=True, sort_into="sorted")
    assert filed() == ["known/class 1/1.png", "unknown/0.png", "unknown/2.png"]


@pytest.mark.parametrize("mode", ["copy", pytest.param("link", marks=needs_links), "hardlink", "older mark"])
def test_a_second_sort_leaves_each_photo_under_its_new_verdict_only(serve, detector, mode, monkeypatch):
    options = {"sort_into": "sorted", "sort_mode": mode if mode in sorting.MODES else "copy", "overwrite": True}
    serve(**options)
    before = filed()
    if mode == "older mark":
        Path("sorted/.fobor-sorted").write_text("")
    with monkeypatch.context() as patch:
        patch.setattr(detector.rule, "thresholds", detector.rule.thresholds + 99)
        serve(dry_run=True, **options)
        assert filed() == before
        serve(**options)
    assert filed() == [f"unknown/{number}.png" for number in range(3)]
    serve(**options)
    assert (filed(), len(os.listdir("in"))) == (before, 3)


def test_a_photo_that_a_person_has_moved_stays_where_they_put_it(serve):
    serve(sort_into="sorted")
    shutil.move("sorted/unknown/2.png", "sorted/known/class 0")
    moved = filed()
    serve(sort_into="sorted", resume=True)
    assert filed() == moved


def test_sorting_a_sorted_folder_removes_no_input(serve, detector, monkeypatch):
    serve(sort_into="sorted")
    monkeypatch.setattr(detector.rule, "thresholds", detector.rule.thresholds - 99)
    serve("again.csv", "sorted/unknown", sort_into="sorted")
    assert "unknown/2.png" in filed()


def test_no_folder_has_the_name_of_a_windows_device():
    for label in ("CON", "nul", "Aux.1", "COM3", "lpt1 .x"):
        assert folder_name(label).startswith("_")
    assert [folder_name(label) for label in ("cone", "COM10")] == ["cone", "COM10"]


def test_a_cluster_gets_the_detectors_top_and_review(serve, monkeypatch):
    from fobor.serving import cluster

    monkeypatch.setattr(cluster, "connect", lambda path, _, loading: Detector.load(path, device="cpu", **loading))
    serve_batch(Detector.load(BUNDLE, device="cpu", top=2, review=0.1), "in", ROWS, ray="local")
    assert [read_csv(ROWS)[2][name] for name in ("verdict", "label_2")] == ["review", "class 1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sort_mode": "link"}, "Add --sort-into"),
        ({"sort_into": ""}, "is empty"),
        ({"output": "-", "overwrite": True}, "--overwrite needs a result file"),
        ({"threads": 2, "device": "cuda"}, "--threads is for"),
        ({"threads": 2, "engine": "tensorrt"}, "--threads is for"),
        ({"trust_engine": True, "device": "cpu"}, "--trust-engine is for"),
        ({"trust_engine": True, "engine": "pytorch"}, "--trust-engine is for"),
        ({"trust_engine": True}, "holds no TensorRT engine"),
        ({"ray": "local", "device": "cuda:1"}, "with no number"),
    ],
)
def test_an_option_with_no_effect_is_refused(serve, options, message):
    with pytest.raises(FoborError, match=message):
        serve_batch(BUNDLE, "in", **{"output": ROWS, **options})
    assert os.listdir() == ["in"]
