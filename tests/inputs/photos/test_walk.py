import os
from pathlib import Path

import pytest

from fobor.inputs.photos.walk import Walk, read_path_list
from tests.helpers import photo, write_photos
from tests.platforms import needs_links


@needs_links
def test_every_photo_once_in_a_repeatable_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("in/b/deep", "in/a", "outside", "in/__MACOSX", "beside"):
        write_photos(tmp_path / folder, 0, [0])
    for name in ("UPPER.JPG", "IMG_0042", "scan 2024.05.01"):
        photo(0).save(tmp_path / "in" / name, "JPEG")
    for name in (".DS_Store", "._UPPER.JPG", "Thumbs.db", "notes.txt", "LICENSE", "next.jpg.part"):
        (tmp_path / "in" / name).write_text("litter")
    for name, target in {"loop": ".", "up": "..", "twin": "a", "linked": "../outside", "knot.jpg": "knot.jpg"}.items():
        os.symlink(target, tmp_path / "in" / name)
    walk = Walk(["in/a/000.png", "in", "in/b", "in/UPPER.JPG"])
    expected = ["a/000.png", "IMG_0042", "UPPER.JPG", "knot.jpg", "scan 2024.05.01", "b/deep/000.png", "linked/000.png"]
    assert [*map(Path, walk)] == [Path("in", name) for name in expected]
    assert walk.skipped.total() == 7


@pytest.mark.parametrize(
    "text", ["my pics/000.png\n", '\ufeff"my pics\\000.png"\r\n\r\n', "# a note\n  my pics/000.png  "]
)
def test_path_lists_as_people_save_them(text, tmp_path):
    (expected,) = write_photos(tmp_path / "my pics", 0, [0])
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert [*map(Path, read_path_list(tmp_path / "list.txt"))] == [expected]


@needs_links
def test_a_link_to_a_photo_is_not_a_second_photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("in", "in/later", "outside"):
        write_photos(tmp_path / folder, 0, [5])
    links = {"0.png": "005.png", "latest.png": "005.png", "a.png": "../outside/005.png", "b.png": "a.png"}
    for name, target in (links | {"c.png": "later/005.png", "dead.png": "gone.png"}).items():
        os.symlink(target, tmp_path / "in" / name)
    assert list(Walk(["in", "outside", "in/b.png"])) == ["in/005.png", "in/a.png", "in/c.png", "in/dead.png"]
    assert list(Walk(["in/latest.png", "in/005.png"])) == ["in/latest.png"]
