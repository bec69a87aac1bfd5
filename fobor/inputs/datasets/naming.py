"""What the names in a data set stand for.

A name can be a class, a split (train, val or test), a container such as "images", a session such as "day 2", or a
folder of annotations.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

UNKNOWN = "unknown"
# The folder that --sort-into gives each verdict. Classes go under "known", so that one called "unknown" stays distinct.
VERDICT_FOLDERS = {"known": "known", "unknown": "unknown", "review": "review", "error": "errors"}
MAX_NAME_BYTES = 200
# Windows takes these names for devices, whatever follows a dot.
_DEVICE = r"^(?=(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$))"
SPLITS = {
    "train": "train training trn",
    "val": "val valid validation validate dev",
    "test": "test testing eval evaluation pred predict prediction holdout",
}
_SPLIT_OF = {word + end: split for split, words in SPLITS.items() for word in words.split() for end in ("", "set")}
_CONTAINER = (
    r"(jpeg)?(images?|imgs?)|photos?|pictures?|pics|files|frames|data|datasets?|sets?|archive|raw|jpe?g|png|obj"
)
_NUMBERED = r"batch|cam|camera|day|fold|lot|part|run|session|shard|shift|site|take|week"
_ANNOTATIONS = r"annotations?|labels?|masks?|ground ?truths?|gt|segmentations?( ?class| ?object)?|trimaps|meta(data)?"


def class_name(folder: Path) -> str:
    """The folder's name, as text that can be stored: bytes that are not UTF-8 are spelled out."""
    return os.fsencode(folder.name).decode(errors="backslashreplace")


def folder_name(label: str) -> str:
    """A label as one folder name that any system takes. One that had to change gets a checksum, to stay distinct."""
    safe = re.sub(rf'[<>:"/\\|?*\x00-\x1f]|^\.|[. ]$|{_DEVICE}', "_", label, flags=re.IGNORECASE)
    safe = safe.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return label if label and safe == label else f"{safe}-{short_hash(label)}"


def short_hash(text: str) -> str:
    """Eight characters that tell apart two names which would otherwise collide."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def same_name(name: str) -> str:
    """The name in Unicode's composed form, since macOS and other systems spell accents in different ways."""
    return unicodedata.normalize("NFC", name)


def without_zeros(name: str) -> str:
    """A spreadsheet saves the name 007 as 7."""
    return name.lstrip("0") or "0" if name.isdecimal() else name


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """The class that a folder or a label stands for: by its name, its sorted folder's, or one that is spelled alike."""
    if (name := same_name(name)) in classes:
        return name
    if exact := [each for each in classes if name in (same_name(each), same_name(folder_name(each)))]:
        return exact[0]
    alike = [each for each in classes if name.strip().casefold() in (same_name(each).casefold(), without_zeros(each))]
    return alike[0] if len(alike) == 1 else None


def words_of(folder: str) -> str:
    """What a folder's name says: "001.Black_footed_Albatross" -> "Black footed Albatross"."""
    name = unicodedata.normalize("NFC", folder.encode(errors="replace").decode())
    name = re.sub(r"^\d+[._]\s*(?=[^\W\d_]{2})", "", name)
    return " ".join(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|_", " ", name).split()) or name


def words_in(name: str) -> list[str]:
    """The words and numbers of a name: "segTrain_2017" gives seg, train and 2017."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """Which of train, val and test a name mentions. "test_tube" mentions one too, so this alone proves nothing."""
    return next((_SPLIT_OF[word] for word in words_in(name) if word in _SPLIT_OF), None)


def beside_split(name: str) -> list[str]:
    """What a name says besides its split, numbers and containers: "seg" for "seg_train", nothing for "val2017"."""
    return [w for w in words_in(name) if not (w in _SPLIT_OF or w.isdigit() or re.fullmatch(_CONTAINER, w))]


def plain_split(name: str) -> str | None:
    """The split that a name stands for, if it says nothing else."""
    return None if beside_split(name) else split_of(name)


def is_unknown(name: str) -> bool:
    return name.strip().lower() == UNKNOWN


def is_unlabelled(name: str) -> bool:
    """Roboflow and CVAT keep the photos that nobody has labelled under these names."""
    return name.lower() in ("unlabeled", "unlabelled", "no_label")


def is_container(name: str) -> bool:
    """Such as "images" or "images_part_2"."""
    words = [word for word in words_in(name) if not word.isdigit() and word not in ("part", "all")]
    return bool(words) and all(re.fullmatch(_CONTAINER, word) for word in words)


def is_session(name: str) -> bool:
    """Such as "2024-05-01", "day 2" or a camera's "100CANON"."""
    dated = r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(\D.*)?|[1-9]\d\d[A-Z_]{5}|DCIM"
    return bool(re.fullmatch(dated, name) or re.fullmatch(rf"({_NUMBERED}) (\d+|[a-z])", " ".join(words_in(name))))


def is_annotation(name: str) -> bool:
    """Such as "masks" or "train_labels". Those can be pictures too."""
    return bool(re.fullmatch(_ANNOTATIONS, " ".join(beside_split(name))))
