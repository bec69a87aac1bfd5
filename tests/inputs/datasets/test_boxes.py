"""Data sets of boxes, and of clips whose items are learned."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import fobor
from fobor import FoborError
from fobor.bundle.bundle import Bundle
from fobor.calib.cross_validation import CrossValidation
from fobor.calib.support import Role
from fobor.inputs.datasets.crops import item_of, origin_of
from fobor.inputs.datasets.dataset import read_classes
from fobor.inputs.photos.preprocessing import Preprocessing
from tests.helpers import CLASSES, photo, shared
from tests.inputs.video.scenes import parts, write_film

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def write_voc(folder, names, numbers):
    """Each picture has one photo of each class, side by side."""
    folder.mkdir(parents=True)
    for number in numbers:
        Image.fromarray(np.hstack([photo(label, number) for label in range(len(names))])).save(folder / f"{number}.png")
        corners = "<xmin>{}</xmin><ymin>0</ymin><xmax>{}</xmax><ymax>72</ymax>".format
        marks = [
            f"<object><name>{name}</name><bndbox>{corners(96 * at, 96 * at + 96)}</bndbox></object>"
            for at, name in enumerate(names)
        ]
        size = f"<size><width>{96 * len(names)}</width><height>72</height></size>"
        (folder / f"{number}.xml").write_text(f"<annotation>{size}{''.join(marks)}</annotation>")
    return folder


def copies(voc, root):
    """The same photos and boxes in the forms of COCO and of YOLO."""
    coco, names = {"images": [], "annotations": []}, []
    for folder in ("coco", "yolo/images", "yolo/labels"):
        (root / folder).mkdir(parents=True)
    for number, path in enumerate(path for path in sorted(voc.iterdir()) if path.suffix != ".xml"):
        xml, lines = ElementTree.parse(path.with_suffix(".xml")), []
        width, height = Image.open(path).size
        coco["images"].append({"id": number, "file_name": path.name, "width": width, "height": height})
        for mark in xml.findall("object"):
            names += {mark.findtext("name")} - {*names}
            left, top, right, bottom = (int(mark.findtext(f"bndbox/{name}")) for name in CORNERS)
            label, box = names.index(mark.findtext("name")), [left, top, right - left, bottom - top]
            coco["annotations"].append({"image_id": number, "category_id": label, "bbox": box})
            shares = np.array([(left + right) / 2, (top + bottom) / 2, *box[2:]]) / ((width, height) * 2)
            lines.append(f"{label} {' '.join(f'{x:.6f}' for x in shares)}\n")
        (root / "yolo/labels" / f"{path.stem}.txt").write_text("".join(lines))
        for folder in ("coco", "yolo/images"):
            shutil.copy(path, root / folder)
    coco["categories"] = [{"id": label, "name": name} for label, name in enumerate(names)]
    (root / "coco/annotations.json").write_text(json.dumps(coco))
    (root / "yolo/data.yaml").write_text(f"names: {json.dumps(names)}")
    return root / "coco", root / "yolo"


def crops_of(folder):
    dataset = read_classes(folder, None, None, 0).cropped(Preprocessing())
    return sorted((dataset.classes[each.label], Image.open(each.path).tobytes()) for each in dataset.photos)


def test_each_box_is_a_photo_of_its_class_in_all_three_forms(tmp_path):
    voc = write_voc(tmp_path / "voc", CLASSES, range(2))
    expected = sorted((name, photo(label, n).tobytes()) for label, name in enumerate(CLASSES) for n in range(2))
    assert [crops_of(folder) == expected for folder in (voc, *copies(voc, tmp_path))] == [True] * 3


def test_the_cards_give_the_same_crops_in_all_three_forms(tmp_path):
    voc = shared("data", "cards", "train")
    first, *others = map(crops_of, (voc, *copies(voc, tmp_path)))
    assert (len(first), len(dict(first)), [each == first for each in others]) == (179, 6, [True, True])


def test_a_yolo_outline_gives_its_box_and_an_empty_box_is_left_out(tmp_path, caplog):
    photo(0).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.25 0.5 0.75 0 0.5 1\n0 0.5 0.5 0 0\n0 0.5 0.5 -0.2 0.2\n")
    assert crops_of(tmp_path) == [("0", photo(0).crop((24, 0, 72, 72)).tobytes())]
    assert caplog.text.count("Left out a box") == 2


def fitted(data, tiny_clip, tmp_path, **options):
    model = fobor.train(data, tmp_path / "model", backbone=tiny_clip, **options).folder
    return fobor.export_bundle(model, tmp_path / "bundle", precision="fp32", target="cpu")


def folds_by_origin(bundle):
    support = bundle.support().ordered()
    rows, folds, found = np.flatnonzero(support.photos(Role.TRAINING)), CrossValidation(support).folds, {}
    for row in rows:
        found.setdefault(origin_of(support.names[row]), set()).add(folds[row])
    return list(found.values())


def test_boxes_are_trained_on_and_eval_takes_those_of_other_classes_for_unknowns(tiny_clip, tmp_path):
    bundle = fitted(write_voc(tmp_path / "train", CLASSES[:2], range(8)), tiny_clip, tmp_path)
    assert (bundle.manifest.classes, bundle.manifest.calibration.photos) == (CLASSES[:2], 8)
    assert [len(folds) for folds in folds_by_origin(bundle)] == [1] * 8
    write_voc(tmp_path / "cards" / "test", CLASSES, range(20, 24))
    evaluation = fobor.evaluate(bundle.folder, (tmp_path / "train").move_into(tmp_path / "cards").parent)
    assert (sorted(evaluation.truth), [*map(len, evaluation.unknown.values())]) == (sorted(CLASSES[:2] * 4), [4])
    assert [result.label for result in evaluation.known] == evaluation.truth


def test_a_bundle_is_trained_and_taught_from_clips_and_names_the_items_on_the_line(tiny_clip, tmp_path, cli):
    for label, folder in enumerate(("train/bolts", "train/nuts", "more/washers")):
        write_film(tmp_path / folder / "clip.mp4", parts([label] * 6, range(6)), 3)
    with pytest.raises(FoborError, match="pass --items"):
        fobor.train(tmp_path / "train", tmp_path / "model", backbone=tiny_clip)
    bundle = fitted(tmp_path / "train", tiny_clip, tmp_path, items=True)
    calibration = bundle.manifest.calibration
    assert calibration.photos == len(set(calibration.scores)) == 12 < len(calibration.scores)  # a score an item
    assert "pass --items" in cli("teach", bundle.folder, tmp_path / "more").stderr
    assert cli("teach", bundle.folder, tmp_path / "more", "--items").exit_code == 0
    taught = Bundle.open(bundle.folder)
    assert [len(folds) for folds in folds_by_origin(taught)] == [1] * 18
    assert not any(Path(name).is_absolute() or ".." in name for name in taught.support().names if item_of(name))
    line = write_film(tmp_path / "line.mp4", parts([2, 0, 1], range(20, 23)), 2.2)
    rows = cli("serve-batch", bundle.folder, line, "--items", "-o", "-").stdout.splitlines()[1:]
    assert [row.split(",")[2] for row in rows] == ["washers", "bolts", "nuts"]
