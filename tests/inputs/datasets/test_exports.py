"""What labelling tools export gives its real classes, or a message that names the cause."""

import json
import os

import pytest

from fobor import FoborError
from fobor.inputs.datasets.dataset import read_classes
from tests.platforms import native

LABELS = ("hex bolt", "no", "no")
RIGHT = {f"{number}.jpg": label for number, label in enumerate(LABELS)}


def coco(pairs=((0, 1), (1, 2), (2, 2), (2, 2))):
    return json.dumps(
        {
            "categories": [{"id": at, "name": name} for at, name in enumerate(("parts", "hex bolt", "no"))],
            "images": [{"id": at, "file_name": file} for at, file in enumerate(RIGHT)],
            "annotations": [{"image_id": image, "category_id": label, "bbox": [0, 0, 9, 9]} for image, label in pairs],
        }
    )


def studio(address, kind="choices"):
    def marks(label, **more):
        return {"result": [{"type": kind, "value": {kind: [label]}}, {"type": "textarea", "value": {}}], **more}

    return json.dumps(
        [
            {
                "id": 7,
                "project": 1,
                "data": {"image": address + file},
                "annotations": [marks(label), marks("skipped", was_cancelled=True)],
            }
            for file, label in RIGHT.items()
        ]
    )


def cvat(mark):
    images = (
        f'<image name="{file}" subset="default"><{mark} label="{label}"/></image>' for file, label in RIGHT.items()
    )
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def each_photo(pattern, text):
    return {pattern.format(number): text(number, label) for number, label in enumerate(LABELS)}


def voc(_, label):
    part = "<part><name>head</name></part>"
    return f"<annotation><filename>old.jpg</filename><object><name>{label}</name>{part}</object></annotation>"


def yolo(number, _):
    return f"{min(number, 1)} 0.5 0.5 0.25 1e-05\r\n" * 2


def labelme(_, label):
    return json.dumps({"flags": {}, "shapes": [{"label": label}], "imagePath": "..\\x.jpg"})


EXPORTS = {
    "label studio": ("images", {"project-1.json": studio("images/")}),
    "label studio, uploads": ("scans", {"p.json": studio("/data/upload/1/0a1b2c3d-")}),
    "label studio, boxes": ("scans", {"p.json": studio("/data/local-files/?d=my%20scans/", "rectanglelabels")}),
    "label studio, short": (
        "scans",
        {"p.json": json.dumps([{"image": f"/x/{file}", "choice": name, "id": 1} for file, name in RIGHT.items()])},
    ),
    "cvat, tags": ("images/default", {"annotations.xml": cvat("tag")}),
    "cvat, boxes": ("images/default", {"annotations.xml": cvat("box")}),
    "darknet": ("obj_train_data", {"obj.names": "hex bolt\nno\n", **each_photo("obj_train_data/{}.txt", yolo)}),
    "ultralytics": (
        "images/{train,val}",
        {"data.yaml": "names:\n  0: hex bolt\n  1: no\n"}
        | each_photo("labels/train/{}.txt", yolo)
        | each_photo("labels/val/{}.txt", yolo),
    ),
    "roboflow yolo": (
        "{train,valid,test}/images",
        {"data.yaml": "nc: 2\nnames: ['hex bolt', 'no']", "README.roboflow.txt": "3 images, annotated"}
        | {
            name: text
            for split in ("train", "valid", "test")
            for name, text in each_photo(split + "/labels/{}.txt", yolo).items()
        },
    ),
    "roboflow coco": ("{train,valid}", {f"{split}/_annotations.coco.json": coco() for split in ("train", "valid")}),
    "coco": (
        "{train2017,val2017}",
        {f"annotations/instances_{split}2017.json": coco() for split in ("train", "val")}
        | {"annotations/captions_train2017.json": '{"images": [{"id": 0, "file_name": "0.jpg"}], "annotations": [{}]}'},
    ),
    "pascal voc": (
        "VOC2012/{JPEGImages,SegmentationClass}",
        {"VOC2012/ImageSets/Main/no_train.txt": "0 -1\n1 1\n2 1", **each_photo("VOC2012/Annotations/{}.xml", voc)},
    ),
    "roboflow voc": ("train", each_photo("train/{}.xml", voc)),
    "labelme": ("scans", each_photo("scans/{}.json", labelme)),
}


def labelled(dataset, val=False):
    photos = [photo for photo in dataset.photos if photo.val == val]
    return sorted((os.path.basename(photo.path), dataset.classes[photo.label]) for photo in photos)


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_give_their_classes(lay_out, name):
    patterns, texts = EXPORTS[name]
    dataset = read_classes(lay_out(patterns, **texts), None, None, 0)
    assert labelled(dataset) == list(RIGHT.items())
    assert labelled(dataset, val=True) == (list(RIGHT.items()) if ",val" in patterns else [])


def test_an_export_may_be_named_by_its_file_or_its_split(lay_out):
    patterns, texts = EXPORTS["roboflow yolo"]
    data = lay_out(f"{patterns} coco/images", **texts, **{"coco/annotations/all.json": coco()})
    for source in ("train", "coco/annotations/all.json"):
        assert labelled(read_classes(f"{data}/{source}", None, None, 0)) == list(RIGHT.items())


def test_one_label_names_the_class_better_than_the_tools_folder(lay_out):
    data = lay_out("images/default", **{"a.json": coco([(0, 1), (1, 1)])})
    assert read_classes(data, None, None, 0).classes == ("hex bolt",)


def test_boxes_and_camera_notes_do_not_overrule_class_folders(lay_out):
    boxes = {"a/0.txt": "0 0.5 0.5 1 1\n1 0.5 0.5 1 1", "b/0.txt": "1 0.5 0.5 1 1", "classes.txt": "a\nb"}
    assert read_classes(lay_out("{a,b}", **boxes), None, None, 0).classes == ("a", "b")
    notes = {"one/bolts/0.json": '{"exposure": 3}', "one/bolts/1.txt": "a first class bolt"}
    assert read_classes(lay_out("one/bolts", **notes) + "/one", None, None, 0).classes == ("bolts",)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"a.json": coco([(0, 1), (0, 2)])}, '0.jpg is "hex bolt" in data/a.json and "no" in'),
        ({"a.json": coco()[:-20]}, "a.json can't be read as labels"),
        ({"a.json": coco([(0, 5)])}, "a.json can't be read as labels .it lacks 5"),
        ({"a.xml": cvat("tag")[:-3]}, "a.xml can't be read as labels"),
        ({"obj.names": "bolt", **each_photo("scans/{}.txt", yolo)}, "1.txt has the class 1, which the list"),
        ({**each_photo("scans/{}.xml", voc), "scans/1.xml": "<annotation><object>"}, "1.xml can't be read"),
        (
            {"via.json": '{"0.jpg1": {"filename": "0.jpg", "file_attributes": {"kind": "a"}}}'},
            "via.json seems to label",
        ),
        ({"ann/0.jpg.json": '{"objects": [{"classTitle": "a"}]}'}, "0.jpg.json seems to label"),
        ({"a.json": '[{"image": "0.jpg", "annotations": [{"label": "a"}]}]'}, "row 1 of data/a.json is not one name"),
        ({"_annotations.txt": "0.jpg 1,2,30,40,0\n1.jpg 5,6,70,80,1"}, "not clear which column of data/_annotations"),
        ({"_classes.csv": "filename, a, b\n0.jpg, 1, 1\n1.jpg, 0, 1"}, "not clear which column"),
    ],
)
def test_exports_that_can_not_be_trusted(lay_out, texts, message):
    with pytest.raises(FoborError, match=native(message)):
        read_classes(lay_out("scans", **texts), None, None, 0)
