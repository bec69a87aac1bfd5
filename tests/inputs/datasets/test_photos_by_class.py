"""What `teach` is given: a data set, one class's folder, or a result file."""

import json
import os

import pytest

from fobor import FoborError
from fobor.inputs.datasets.dataset import photos_by_class, read_classes
from tests.platforms import native

CLASSES = ("crazing", "007", "=a/b")
HEADINGS = ("path", "verdict", "label", "score", "frame")
ROWS = [
    ("data/in/0.jpg", "known", "crazing", 1, None),
    ("data/in/1.jpg", "known", "crazing", 1, None),
    ("data/in/2.jpg", "review", "crazing", 0, None),
    ("data/in/3.jpg", "error", None, None, None),
    ("data/in/4.jpg", "known", "007", 1, None),
    ("data/in/gone.jpg", "known", "crazing", 1, None),
    ("data/in/clip.mp4", "known", "crazing", 1, 0),
    ("data/in/1.jpg", "unknown", "crazing", -1, None),
]


def counts(path):
    return {name: len(photos) for name, photos in photos_by_class(path, CLASSES).items()}


@pytest.mark.parametrize(
    ("patterns", "path", "expected"),
    [
        ("crazing/{cam1,cam2}", "data/crazing", {"crazing": 6}),
        ("crazing/{cam1,cam2}", "data", {"crazing": 6}),
        ("Crazing/{left,right} Crazing", "data/Crazing", {"crazing": 9}),
        ("crazing/{train,val}", "data/crazing", {"crazing": 3}),
        ("crazing/{crazing,new}", "data/crazing", {"crazing": 3, "new": 3}),
        ("unknown/{crazing,dogs}", "data/unknown", {"unknown": 6}),
        ("Unknown", "data", {"unknown": 3}),
        ("{train,val}/{crazing,new} unknown", "data", {"crazing": 3, "new": 3, "unknown": 3}),
        ("known/crazing new unknown review errors .fobor-sorted", "data", {"crazing": 3, "new": 3, "unknown": 3}),
    ],
)
def test_folders(lay_out, patterns, path, expected):
    lay_out(patterns)
    assert counts(path) == expected


@pytest.mark.parametrize(
    ("patterns", "path", "message"),
    [
        ("pits/{cam1,cam2}", "data/pits", '"cam1" in data/pits looks like a camera'),
        ("crazing/{cam1,unknown}", "data/crazing", 'holds a folder called "unknown"'),
        ("pits", "data/pits", "no class folders"),
        ("pits", "data/pots", "does not exist"),
        ("pits", "data/pits/0.jpg", "not a folder or a labels file"),
    ],
)
def test_folders_that_are_unclear(lay_out, patterns, path, message):
    lay_out(patterns)
    with pytest.raises(FoborError, match=native(message)):
        counts(path)


def as_csv(rows, mark=","):
    return "".join(mark.join("" if cell is None else str(cell) for cell in row) + "\r\n" for row in rows)


@pytest.mark.parametrize("name", ["r.csv", "edited.csv", "r.jsonl", "r.parquet"])
def test_a_result_file_is_read_by_its_verdicts(lay_out, name, caplog):
    records = [dict(zip(HEADINGS, row, strict=True)) for row in ROWS]
    edited = as_csv([("Monday",), map(str.title, HEADINGS), *ROWS, ("checked by Ann",)], ";")
    texts = {
        "out/r.csv": as_csv([HEADINGS, *ROWS]),
        "out/edited.csv": edited.replace("007", "7").replace("unknown", "Unknown"),
        "out/r.jsonl": "\n".join(map(json.dumps, records)),
    }
    lay_out("in/{0,1,2,3,4}.jpg in/clip.mp4", **texts)
    if name == "r.parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(records), "data/out/r.parquet")
    found = photos_by_class(f"data/out/{name}", CLASSES)
    names = {label: [os.path.basename(path) for path in paths] for label, paths in found.items()}
    assert names == {"crazing": ["0.jpg"], "007": ["4.jpg"], "unknown": ["1.jpg"]}
    assert "1 marked review, 1 marked error, 1 whose photo is not there, 1 of video frames" in caplog.text
    dataset = read_classes(f"data/out/{name}", None, None, 0)
    assert (len(dataset.photos), len(dataset.unknown)) == (2, 1)


def test_a_label_that_was_kept_from_a_spreadsheet_comes_back(lay_out):
    lay_out("in", **{"r.csv": "path,verdict,label\nin/0.jpg,known,'=a/b"})
    assert counts("data/r.csv") == {"=a/b": 1}


@pytest.mark.parametrize(
    ("row", "path", "message"),
    [
        ("images/0.jpg,knwon,crazing", "data/r.csv", 'row 2 of data/r.csv has the verdict "knwon"'),
        ("images/0.jpg,known,", "data/r.csv", "row 2 .* has no label"),
        ("images/0.jpg,review,crazing", "data/r.csv", r"no row to learn from \(1 marked review\)"),
        ("images/0.jpg,known,crazing", "data", "has no class folders"),
    ],
)
def test_result_files_that_are_unclear(lay_out, row, path, message):
    lay_out("images", **{"r.csv": f"path,verdict,label\n{row}"})
    with pytest.raises(FoborError, match=native(message)):
        counts(path)


def test_verdicts_are_not_classes_when_the_labels_were_deleted(lay_out):
    lay_out("in", **{"r.csv": "path,verdict,score\nin/0.jpg,known,1\nin/1.jpg,unknown,0"})
    with pytest.raises(FoborError, match="is known, but has no label"):
        counts("data/r.csv")
