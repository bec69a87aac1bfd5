"""The files that labelling tools export. Each reader gives None for a file that is not of its kind.

Only the labels of boxes and outlines are read, since fobor learns whole photos.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from fobor.errors import check
from fobor.inputs.datasets.index import LabelRow, PhotoIndex
from fobor.inputs.photos.walk import is_photo_name
from fobor.inputs.text_files import read_lines, read_text

# A class number, then the coordinates of a box or an outline as shares of the photo.
YOLO_LINE = re.compile(r"^ *(\d+)(?:[ \t]+-?\d(?:\.\d*)?(?:e-?\d+)?){4,}[ \t\r]*$", re.MULTILINE)
YOLO_NAMES = ("*.names", "classes.txt", "_darknet.labels", "*.yaml", "*.yml")


def coco(data: Any, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    if not (isinstance(data, dict) and {"images", "annotations"} <= data.keys()):
        return None
    files = {image["id"]: image["file_name"] for image in data["images"]}
    names = {category["id"]: category["name"] for category in data.get("categories", ())}
    return [LabelRow(files[mark["image_id"]], names[mark["category_id"]]) for mark in data["annotations"] if names]


def label_studio(data: Any, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    if not (
        isinstance(data, list) and data and isinstance(data[0], dict) and {"data", "annotations"} <= data[0].keys()
    ):
        return None
    rows = []
    for task in data:
        addresses = (unquote(str(value)).split("?d=")[-1].partition("?")[0] for value in task["data"].values())
        file = next(filter(is_photo_name, addresses), "")
        if not index.find(file, path):  # Label Studio puts eight characters before the name of an upload
            file = re.sub(r"(^|/)[0-9a-f]{8}-", r"\1", file)
        results = [result for each in task["annotations"] if not each.get("was_cancelled") for result in each["result"]]
        kinds = [result for result in results if result["type"].endswith(("choices", "labels"))]
        rows += [LabelRow(file, label, f"task {task['id']}") for kind in kinds for label in kind["value"][kind["type"]]]
    return rows


def labelme(data: Any, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    if not (isinstance(data, dict) and {"shapes", "imagePath"} <= data.keys()):
        return None
    flags = [name for name, is_set in (data.get("flags") or {}).items() if is_set]
    file = index.own_name(path) or data["imagePath"]
    return [LabelRow(file, label) for label in flags or [shape["label"] for shape in data["shapes"]]]


def cvat(xml: Element, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    """A photo's tag outranks the labels of the shapes on it."""
    if xml.tag != "annotations" or xml.find("image") is None:
        return None
    return [
        LabelRow(f"{image.get('subset', '')}/{image.attrib['name']}".removeprefix("/"), mark.attrib["label"])
        for image in xml.findall("image")
        for mark in image.findall("tag") or image.findall("*[@label]")
    ]


def pascal_voc(xml: Element, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    if xml.tag != "annotation":
        return None
    file = index.own_name(path) or xml.findtext("filename", "")
    return [LabelRow(file, name.text or "") for name in xml.findall("object/name")]


def yolo(text: str, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    """Darknet's and Ultralytics' form: a text file for each photo, and a list of class names nearby."""
    if not (file := index.own_name(path)):
        return None
    numbers = {int(number) for number in YOLO_LINE.findall(text)}
    if not numbers:
        return []
    if path.parent not in index.class_names:
        index.class_names[path.parent] = _yolo_names(path.parent)
    names = index.class_names[path.parent] or {number: str(number) for number in numbers}
    check(numbers <= names.keys(), f"{path} has the class {max(numbers)}, which the list of class names lacks. Add it.")
    return [LabelRow(file, names[number]) for number in sorted(numbers)]


def _yolo_names(folder: Path) -> dict[int, str]:
    for place in (folder, *folder.absolute().parents[:2]):
        for file in (file for pattern in YOLO_NAMES for file in sorted(place.glob(pattern)) if file.name[0] != "."):
            if names := _yaml_names(file) if file.suffix in (".yaml", ".yml") else read_lines(file):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return {int(number): name for number, name in pairs}
    return {}


def _yaml_names(file: Path) -> Any:
    import yaml

    try:
        settings = yaml.load(read_text(file), yaml.BaseLoader)  # it keeps all values as text, so "no" stays a name
    except yaml.YAMLError as error:
        raise ValueError(f"in {file}: {error}") from None
    return settings.get("names") if isinstance(settings, dict) else None
