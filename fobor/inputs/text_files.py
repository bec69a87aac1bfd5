"""The text files that users write, such as lists, tables and class names. They are UTF-8, whatever the locale is."""

import os
from contextlib import suppress
from pathlib import Path

from fobor.errors import FoborError, check
from fobor.system.files import MAX_TEXT_BYTES, PathLike


def as_text(name: str) -> str:
    """A file name as users' text files spell it. Most names are UTF-8, even where the locale is not."""
    with suppress(UnicodeError):
        return os.fsencode(name).decode()
    return name


def as_file_name(text: str) -> str:
    """The file name whose bytes are this text in UTF-8, whatever the locale is."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def read_text(path: PathLike, errors: str = "strict") -> str:
    """A text file that a user wrote."""
    check(os.stat(path).st_size <= MAX_TEXT_BYTES, f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MB. Split it.")
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := Path(path).read_text(encoding="utf-8-sig", errors=errors)):
            return text
    raise FoborError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def read_lines(path: PathLike) -> list[str]:
    """The lines of a text file that a user wrote, without the empty ones."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]
