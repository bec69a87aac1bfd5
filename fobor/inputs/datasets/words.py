"""The words that describe each class in a prompt: from its folder's name, or from a --class-names file."""

import csv
import re
from pathlib import Path

import msgspec

from fobor.errors import FoborError, check
from fobor.inputs.datasets.naming import same_name, words_of
from fobor.inputs.text_files import read_lines
from fobor.system.files import PathLike

COLUMN_MARKS = (",", ";", "|")


def read_words(classes: tuple[str, ...], path: PathLike | None) -> tuple[str, ...]:
    """The words for each class: from its folder's name, unless the file at `path` gives them."""
    given = _given_words(classes, path) if path else {}
    return tuple(words_of(given.get(same_name(name), name)) for name in classes)


def _given_words(classes: tuple[str, ...], path: PathLike) -> dict[str, str]:
    folders = [same_name(name) for name in classes]
    lines = [same_name(line) for line in read_lines(path) if not line.startswith("#") and line.strip(",;\t ")]
    if Path(path).suffix.lower() == ".json":
        try:
            lines = [
                f"{key}\t{value}" for key, value in msgspec.json.decode("".join(lines), type=dict[str, str]).items()
            ]
        except msgspec.DecodeError as error:
            raise FoborError(f'{path} must be like {{"folder": "words"}} ({error}).') from None
    # The longest name first, so that "pear 2" is not read as "pear" with the words "2".
    names = "|".join(re.escape(name) for name in sorted(folders, key=len, reverse=True))
    row = re.compile(rf"""(["']?)({names})\1(?: *([,;:=|\t])|\s+|$)(.*)""", re.IGNORECASE)
    spelled = {name.lower(): name for name in folders}
    given: dict[str, str] = {}
    strays = []
    for line in lines:
        if not (match := row.fullmatch(line)):
            strays.append(line)
            continue
        name = match[2] if match[2] in folders else spelled[match[2].lower()]
        # A spreadsheet may have further columns.
        cells = next(
            csv.reader([match[4]], delimiter=match[3] if match[3] in COLUMN_MARKS else "\t", skipinitialspace=True)
        )
        words = next((cell.strip("' ") for cell in cells if cell.strip()), name)
        check(given.setdefault(name, words) == words, f'{path} gives "{name}" two names. Keep one line for it.')
    if not given and len(lines) == len(folders) and not any(re.search(r"[,;:=\t]", line) for line in lines):
        by_number = sorted(folders, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name).lower())
        check(
            by_number == folders,
            f'the order of {path} is ambiguous for these folders. Write each line as "folder,words".',
        )
        return dict(zip(folders, lines, strict=True))
    unnamed = [name for name in folders if name not in given]
    strays = [line for line in strays if line != lines[0] or not given]  # the first line may be a header
    if unnamed and (strays or not given):
        raise FoborError(
            f'{path} has no line for the folder "{unnamed[0]}"'
            + (f', and "{strays[0]}" names no folder' if strays else "")
            + '. Write each line as "folder,words".'
        )
    return given
