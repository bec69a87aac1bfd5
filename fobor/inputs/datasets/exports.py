"""The files that labelling tools export. Each reader gives None for a file that is not of its kind.

The boxes of Pascal VOC, COCO and YOLO are read. In the other forms, a shape's label is that of the whole photo.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from fobor.errors import check
from fobor.inputs.datasets.index import LabelRow, PhotoIndex
from fobor.inputs.photos.boxes import Box
from fobor.inputs.photos.walk import is_photo_name
from fobor.inputs.text_files import read_lines, read_text

# A class number, then the coordinates of a box or an outline as shares of the photo.
YOLO_LINE = re.compile(r"^ *(\d+)((?:[ \t]+-?\d(?:\.\d*)?(?:e-?\d+)?){4,})[ \t\r]*$", re.MULTILINE)
YOLO_NAMES = ("*.names", "classes.txt", "_darknet.labels", "*.yaml", "*.yml")


def coco(data: Any, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    if not (isinstance(data, dict) and {"images", "annotations"} <= data.keys()):
        return None
    images, rows = {image["id"]: image for image in data["images"]}, []
    names = {category["id"]: category["name"] for category in data.get("categories", ())}
    for mark in data["annotations"] if names else ():
        image, box = images[mark["image_id"]], None
        if mark.get("bbox"):
            x, y, width, height = map(float, mark["bbox"])
            box = _shares((x, y, x + width, y + height), image.get("width"), image.get("height"))
        if not mark.get("iscrowd"):  # that box is around many things
            rows.append(LabelRow(image["file_name"], names[mark["category_id"]], box=box))
    return rows


def _shares(box: Iterable[Any], width: Any, height: Any) -> Box:
    """A box in pixels as shares of the size that its file states, so that it still fits a photo that was shrunk."""
    left, top, right, bottom = map(float, box)
    width, height = float(width or 0) or 1, float(height or 0) or 1
    return left / width, top / height, right / width, bottom / height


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
    size, rows = (xml.findtext("size/width"), xml.findtext("size/height")), []
    for mark in xml.findall("object[name]"):
        corners = [mark.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
        rows.append(LabelRow(file, mark.findtext("name", ""), box=_shares(corners, *size) if any(corners) else None))
    return rows


def yolo(text: str, path: Path, index: PhotoIndex) -> list[LabelRow] | None:
    """Darknet's and Ultralytics' form: a text file for each photo, and a list of class names nearby."""
    if not (file := index.own_name(path)):
        return None
    marks = [(int(number), _yolo_box([*map(float, values.split())])) for number, values in YOLO_LINE.findall(text)]
    if not (numbers := {number for number, _ in marks}):
        return []
    if path.parent not in index.class_names:
        index.class_names[path.parent] = _yolo_names(path.parent)
    names = index.class_names[path.parent] or {number: str(number) for number in numbers}
    check(numbers <= names.keys(), f"{path} has the class {max(numbers)}, which the list of class names lacks. Add it.")
    return [LabelRow(file, names[number], box=box) for number, box in marks]


def _yolo_box(values: list[float]) -> Box:
    """The values are an outline's corners, or a box's middle and size, which a confidence or key points may follow."""
    if len(values) > 4 and len(values) % 2 == 0 and max(values) <= 1:
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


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
