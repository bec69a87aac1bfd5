"""Wording that messages share."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun, such as "1 photo" or "1,200 photos". `plural` is for an irregular noun."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
