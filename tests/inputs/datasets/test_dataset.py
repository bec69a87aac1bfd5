"""Training folders and class-name files as users bring them."""

import pytest

from fobor import FoborError
from fobor.inputs.datasets.dataset import read_classes
from fobor.inputs.datasets.words import read_words
from tests.helpers import CLASSES, write_classes, write_photos

FOLDERS = ("0", "SKU-4471", "n01440764")
WORDS = ("hex bolt", "café nut", "tench")


def test_litter_is_neither_a_photo_nor_a_class(tmp_path):
    write_classes(tmp_path, numbers=range(2))
    for folder in ("__MACOSX", ".ipynb_checkpoints", "bolts/.ipynb_checkpoints"):
        write_photos(tmp_path / folder, 5, [0])
    for name in (".DS_Store", "README.txt", "bolts/._000.png", "bolts/Thumbs.db", "bolts/notes.txt"):
        (tmp_path / name).write_bytes(b"litter")
    dataset = read_classes(tmp_path, None, None, 0)
    assert (dataset.classes, len(dataset.photos)) == (CLASSES, 6)


def test_a_root_of_splits_is_understood(tmp_path):
    for split, numbers in (("Train", range(3)), ("val", range(3, 5)), ("test", range(5, 9))):
        write_classes(tmp_path / split, numbers=numbers)
    dataset = read_classes(tmp_path, None, None, 0)
    assert (dataset.classes, len(dataset.photos), sum(photo.val for photo in dataset.photos)) == (CLASSES, 15, 6)


def test_flat_splits_are_not_two_classes(tmp_path):
    with pytest.raises(FoborError, match="has no class folders"):
        read_classes(write_classes(tmp_path, ["train", "val"], [0]), None, None, 0)


def test_a_class_may_be_called_train(tmp_path):
    assert read_classes(write_classes(tmp_path, ["bus", "train"], [0]), None, None, 0).classes == ("bus", "train")


def test_a_class_with_no_photo_is_named(tmp_path):
    (write_classes(tmp_path, numbers=[0]) / "manuals").mkdir()
    (tmp_path / "manuals" / "a.pdf").write_bytes(b"%PDF")
    with pytest.raises(FoborError, match=r'class "manuals" has no readable photo \(1 .pdf\)'):
        read_classes(tmp_path, None, None, 0)


def test_shots_are_a_seeded_sample(task):
    first, again, other = (read_classes(task / "train", None, 3, seed).photos for seed in (0, 0, 1))
    assert len(first) == 9
    assert first == again != other


@pytest.mark.parametrize(
    "text",
    [
        "0,hex bolt\nSKU-4471,café nut\nn01440764,tench",
        'folder,name,state\n0,hex bolt,checked\nSKU-4471,"café nut",checked\nn01440764,tench,',
        "\ufefffolder;name\r\n0;hex bolt;\r\nSKU-4471;café nut;\r\n;;\r\nn01440764;tench;\r\n\r\n",
        'n01440764\ttench\n"SKU-4471","cafe\u0301 nut"\n# a note\n0: hex_bolt\n',
        "0 hex bolt\rsku-4471 = café nut\rn01440764 tench\rn01443537 goldfish\r",
    ],
)
def test_class_names_as_people_save_them(text, tmp_path):
    (tmp_path / "names.txt").write_bytes(text.encode())
    assert read_words(FOLDERS, tmp_path / "names.txt") == WORDS


def test_class_names_in_json_or_in_order(tmp_path):
    (tmp_path / "names.json").write_text('{\n"0": "cat",\n"1": "dog"\n}')
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    assert (
        read_words(("0", "1"), tmp_path / "names.json")
        == read_words(("0", "1"), tmp_path / "names.txt")
        == ("cat", "dog")
    )


@pytest.mark.parametrize(
    ("folders", "data", "message"),
    [
        (("1", "10", "2"), b"cat\ndog\ncow", "order .* is ambiguous"),
        (FOLDERS, b"0,bolt\nSKU-4417,nut", '"SKU-4417,nut" names no folder'),
        (FOLDERS, b"0,bolt\n0,nut", "two names"),
        (FOLDERS, "0,bolt".encode("utf-16"), "Save it as UTF-8"),
        (FOLDERS, b"", "has no line for"),
    ],
)
def test_class_names_that_can_not_be_trusted(folders, data, message, tmp_path):
    (tmp_path / "names.txt").write_bytes(data)
    with pytest.raises(FoborError, match=message):
        read_words(folders, tmp_path / "names.txt")
