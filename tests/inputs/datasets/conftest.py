import os

import pytest


def expand(pattern):
    """ "a/{b,c}" gives a/b and a/c."""
    if "{" not in pattern:
        return [pattern]
    before, rest = pattern.split("{", 1)
    choices, after = rest.split("}", 1)
    return [path for choice in choices.split(",") for path in expand(before + choice + after)]


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """A folder gets three photos, and a path that ends in a slash stays empty. Listing reads no photo."""
    monkeypatch.chdir(tmp_path)

    def make(patterns, **texts):
        for path in (path for pattern in patterns.split() for path in expand(pattern)):
            files = [path] if "." in path else [] if path.endswith("/") else expand(path + "/{0,1,2}.jpg")
            (tmp_path / "data" / os.path.dirname(files[0] if files else path)).mkdir(parents=True, exist_ok=True)
            for file in files:
                (tmp_path / "data" / file).touch()
        for name, text in texts.items():
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "data" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return "data"

    return make
