"""Result files that a person or a spreadsheet has saved."""

import csv
import json
import os
from pathlib import Path

import pytest

from fobor import FoborError
from fobor.serving import sorting
from fobor.serving.result_file import read_rows
from tests.helpers import read_csv
from tests.platforms import needs_links, replaces_an_open_file
from tests.serving.user_files.helpers import FRAMES, ROWS, add, filed, names, save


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
