"""The errors that are the user's to mend."""

from collections.abc import Mapping
from importlib.util import find_spec


class FoborError(Exception):
    """Bad input or a missing piece. The message names the cause and the fix."""


class DiskFullError(FoborError, OSError):
    """A write found no room."""


def choose[T](table: Mapping[str, T], name: str, what: str) -> T:
    """The row of `table` called `name`."""
    if name not in table:
        raise FoborError(f'there is no {what} "{name}". Choose from: {", ".join(table)}.')
    return table[name]


def check(holds: bool, message: str) -> None:
    """Refuse an impossible value."""
    if not holds:
        raise FoborError(message)


def require(extra: str, *modules: str) -> None:
    """Name the line to type when an optional dependency is absent, without importing it."""
    for module in modules:
        check(
            find_spec(module) is not None,
            f'{module} is not installed. In the fobor folder, run: pip install ".[{extra}]"',
        )
