"""A result file of serve-batch as a data set, once a person has checked its verdicts."""

import os
import re
from collections import Counter
from pathlib import Path

from fobor.errors import check, require
from fobor.inputs.datasets import tables
from fobor.inputs.datasets.index import PhotoIndex
from fobor.inputs.datasets.naming import UNKNOWN, VERDICT_FOLDERS
from fobor.inputs.photos.walk import locate
from fobor.inputs.text_files import read_text
from fobor.system.progress import log


def result_classes(path: Path) -> dict[str, str] | None:
    """Each photo's class, if `path` is a result file of serve-batch."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        require("parquet", "pyarrow")
        from pyarrow import parquet

        with tables.naming_damage(path):
            sheet = tables.sheet_of_json(parquet.read_table(path).to_pylist())
        check(bool(tables.result_headings(sheet)), f"{path} is not a result file. Save its labels as CSV.")
    elif suffix in (".csv", ".tsv", ".jsonl"):
        with tables.naming_damage(path):
            # A result file keeps the bytes of file names that are not UTF-8.
            sheet = tables.sheet_of(read_text(path, "surrogateescape"), path, PhotoIndex(path.parent, []))
    else:
        return None
    return _classes_in(sheet, path) if tables.result_headings(sheet) else None


def _classes_in(sheet: tables.Sheet, path: Path) -> dict[str, str]:
    """Each photo's class, as its verdict says. The label of a rejected photo is only the class that it is most like."""
    start, headings = tables.result_headings(sheet) or (0, [])
    classes: dict[str, str] = {}
    left_out: Counter[str] = Counter()
    for number, cells in sheet:
        row = dict(zip(headings, cells, strict=False))
        if number <= start or not row.get("path") or row["path"].lower() == "path":
            continue
        verdict, label = row.get("verdict", "").lower(), row.get("label", "").replace("\N{NO-BREAK SPACE}", " ")
        label = re.sub(r"^'(?=[-=+@'])", "", label)  # the quote kept a spreadsheet from running it as a formula
        photo = os.path.normpath(locate(row["path"], path.parent) or row["path"])
        classes.pop(photo, None)  # a photo that changed has several rows, and the last one counts
        if not (verdict or label or os.path.lexists(photo)):
            continue  # a note
        where = f"row {number} of {path}"
        check(verdict in VERDICT_FOLDERS, f'{where} has the verdict "{verdict}". Write known, unknown or review.')
        check(bool(label) or verdict != "known", f"{where} is known, but has no label. Write its class.")
        if verdict in ("review", "error"):
            left_out[f"marked {verdict}"] += 1
        elif row.get("frame") or row.get("time"):
            left_out["of video frames"] += 1
        elif {"region", "left", "bottom"} <= row.keys():
            left_out["of regions, whose crops --sort-into files"] += 1
        elif not os.path.isfile(photo):
            left_out["whose photo is not there"] += 1
        else:
            classes[photo] = label if verdict == "known" else UNKNOWN
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items()) or "it has none"
    check(
        bool(classes),
        f"{path} has no row to learn from ({reasons}). Mark photos known or unknown, and run this in the folder "
        "where serve-batch ran.",
    )
    if left_out:
        log.warning("Left out these rows of %s: %s.", path, reasons)
    return classes
