import logging
import os

import pytest

from fobor import FoborError, serve_batch
from fobor.inputs.datasets.naming import folder_name
from tests.helpers import photo, write_photos
from tests.platforms import needs_links


@pytest.fixture
def dump(tmp_path):
    """Two cameras that use the same file names."""
    write_photos(tmp_path / "in" / "a", 0, range(2))
    write_photos(tmp_path / "in" / "b", 0, range(2))
    photo(0, 5).save(tmp_path / "in" / "b" / "000.png")
    photo(0, 6).save(tmp_path / "in" / "b" / "001.png")
    photo(40).point(lambda value: 255 * (value > 128)).save(tmp_path / "in" / "other.png")
    (tmp_path / "in" / "broken.jpg").write_bytes(b"junk")
    return tmp_path / "in"


def contents(folder):
    return sorted(
        (path.parent.relative_to(folder).as_posix(), path.read_bytes())
        for path in folder.rglob("[!.]*")
        if path.is_file()
    )


@pytest.mark.parametrize("mode", ["copy", pytest.param("link", marks=needs_links), "hardlink"])
def test_each_photo_is_filed_once_and_no_original_changes(detector, dump, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(detector.rule, "classes", ("unknown", "b", "c"))
    before = contents(dump)
    for _ in range(2):  # the sorted folder lies inside the input, and is not read back
        summary = serve_batch(
            detector, dump, tmp_path / "rows.csv", sort_into=dump / "sorted", sort_mode=mode, resume=True
        )
    filed = contents(dump / "sorted")
    assert summary.verdicts.total() == 6
    assert [folder for folder, _ in filed] == ["errors", *["known/unknown"] * 4, "unknown"]
    assert sorted(data for _, data in filed) == sorted(data for _, data in before)
    assert [entry for entry in contents(dump) if not entry[0].startswith("sorted")] == before


def test_a_dry_run_files_nothing(detector, dump, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fobor")
    serve_batch(detector, dump, "-", sort_into=tmp_path / "sorted", dry_run=True)
    assert len({line.split(" as ")[1] for line in caplog.messages if line.startswith("Would file")}) == 6
    assert not (tmp_path / "sorted").exists()


def test_someone_elses_folder_is_refused(detector, dump, tmp_path):
    with pytest.raises(FoborError, match="did not sort"):
        serve_batch(detector, dump, tmp_path / "rows.csv", sort_into=dump)


def test_any_label_is_one_distinct_folder():
    labels = ["..", ".", "", "a/b", "a_b", "/etc", "a\\b", "x" * 300, "x" * 301, "漢" * 100, "nul\0"]
    names = [folder_name(label) for label in labels]
    assert len(set(names)) == len(labels)
    assert all(name == os.path.basename(name) and name[0] != "." and len(name.encode()) < 255 for name in names)
