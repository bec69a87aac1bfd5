"""Which layout a data set has. Folders can give its classes, and so can labels files. If both do, they must agree."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fobor.errors import check
from fobor.inputs.datasets.folders import NORMAL_NAMES, Layout, NoClassesError, has_photos, read_folders
from fobor.inputs.datasets.labels import SUFFIXES, LabelFiles
from fobor.inputs.datasets.naming import find_class, is_session, is_unknown
from fobor.inputs.datasets.results import result_classes
from fobor.inputs.photos.walk import SORTED_MARK, check_exists
from fobor.system.progress import log


def find_layout(source: Path, expected: Sequence[str] = ()) -> Layout:
    """`expected` are the classes that are known already, when `source` holds validation photos or photos to teach."""
    check_exists(source)
    if source.is_file():
        return _from_file(source)
    try:
        layout = read_folders(source, expected)
    except NoClassesError:
        labels = LabelFiles(source)
        if labels.files or labels.faults or labels.doubts:
            return _from_labels(labels)
        raise
    if (source / SORTED_MARK).exists():
        return layout
    labels = LabelFiles(source)
    names = [name for name, paths in layout.train.items() if not is_unknown(name) and has_photos(paths[0])]
    # An export may keep all its photos in one folder, or in one for each day. Such a name is no evidence of a class.
    has_no_real_names = len(names) == 1 or all(map(is_session, names))
    is_trusted = not has_no_real_names or all(
        name.lower() in NORMAL_NAMES or find_class(name, expected) for name in names
    )
    if not is_trusted:
        labels.check_readable()
    if not labels.files:
        return layout
    given, is_stated = labels.labels_by_photo(), labels.files[0].is_stated
    # A table with no heading for its labels may be somebody's notes, unless it covers most of the photos.
    counts = is_stated or (not is_trusted and 2 * len(given) > len(labels.index.paths))
    if not (counts and _disagree(layout, given, has_better_names=is_stated and not is_trusted)):
        return layout
    first = labels.files[0].path
    check(
        has_no_real_names,
        f"{first} and the folders in {layout.root} give different classes. To use the folders, move the labels away. "
        + (f"To use the labels, pass {first}." if len(labels.files) == 1 else "To use the labels, merge the folders."),
    )
    return _from_labels(labels)


def boxes_to_evaluate(source: Path) -> Layout | None:
    """A data set's boxes, as a layout's `train`. Of several splits, it has the one that training sees least."""
    may_have = source.is_dir() or (source.is_file() and source.suffix.lower() in (".json", ".xml"))
    if not (may_have and any(row.box for file in LabelFiles(source).files for row in file.rows)):
        return None
    if (layout := find_layout(source)).test or layout.val:
        log.info("%s holds splits, of which the %s one is used.", source, "test" if layout.test else "validation")
    return replace(layout, train=layout.test or layout.val or layout.train) if layout.boxes else None


def _disagree(layout: Layout, labels: dict[str, set[str]], has_better_names: bool) -> bool:
    """Whether the labels group the photos in another way than the class folders, or give better names than those."""
    class_of = {Path(os.path.normpath(path)): name for name, paths in layout.train.items() for path in paths}
    photos = [
        (class_of[folder].casefold(), {label.casefold() for label in given})
        for photo, given in labels.items()
        for folder in Path(photo).parents
        if folder in class_of
    ]
    pairs = {(name, label) for name, given in photos for label in given}
    names, words = {name for name, _ in pairs}, {label for _, label in pairs}
    if names & words:
        return any(name in words and name not in given for name, given in photos)
    return (has_better_names and not all(map(str.isdigit, words))) or len(pairs) > min(len(names), len(words))


def _from_file(path: Path) -> Layout:
    if (results := result_classes(path)) is not None:
        layout = Layout(path.parent, {})
        for photo, label in results.items():
            layout.train.setdefault(label, []).append(Path(photo))
        return layout
    check(
        path.suffix.lower() in SUFFIXES,
        f"{path} is not a folder or a labels file. Give a folder that holds a folder of photos for each class.",
    )
    return _from_labels(LabelFiles(path))


def _from_labels(labels: LabelFiles) -> Layout:
    labels.check_readable()
    check(bool(labels.files), f"the labels in {labels.index.root} give no photo a class. Label some, and export again.")
    entries, layout = labels.entries(), Layout(labels.index.root, {})
    # A file that lists only validation or test photos was passed for the sake of those.
    has_training = any(entry.split in (None, "train") for entry in entries.values())
    for (photo, box), entry in entries.items():
        classes = {"val": layout.val, "test": layout.test}.get(entry.split or "") if has_training else None
        (layout.train if classes is None else classes).setdefault(entry.label, []).append(Path(photo))
        if box:
            layout.boxes.setdefault((entry.label, Path(photo)), []).append(box)
    return layout
