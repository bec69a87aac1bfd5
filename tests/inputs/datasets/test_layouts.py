"""Data sets as people download them give their real classes, or a message that names the folder to pass."""

import logging
import os

import pytest

from fobor import FoborError
from fobor.inputs.datasets.dataset import photos_by_class, read_classes, read_unlabelled
from tests.platforms import native


def counts(dataset):
    val = sum(photo.val for photo in dataset.photos)
    return " ".join(dataset.classes), len(dataset.photos) - val, val, len(dataset.unknown)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("parts/{a,b}", ("a b", 6, 0, 0)),
        ("archive/parts/{a,b} archive/parts/cover.jpg __MACOSX/parts/a README.txt", ("a b", 6, 0, 0)),
        ("archive/bolts", ("bolts", 3, 0, 0)),
        ("parts/{train,test}/{a,b}", ("a b", 6, 0, 0)),
        ("seg_train/seg_train/{a,b} seg_test/seg_test/{a,b} seg_pred/seg_pred", ("a b", 6, 0, 0)),
        ("{train2017,val2017}/{a,b} annotations/instances.xml", ("a b", 6, 6, 0)),
        ("{TrainingSet,Validation_Set,testset}/{a,b}", ("a b", 6, 6, 0)),
        ("{train_aug,val}/{a,b}", ("a b", 6, 6, 0)),
        ("{train,validation}/images/{a,b} {train,validation}/annotations/0.xml", ("a b", 6, 6, 0)),
        ("birds/images/{a,b} birds/segmentations/{a,b} birds/parts/list.txt", ("a b", 6, 0, 0)),
        ("{a,b}/{train,val,test}", ("a b", 6, 6, 0)),
        ("bottle/train/good bottle/test/{good,broken} bottle/ground_truth/broken", ("good", 3, 0, 0)),
        ("train/{a,b} val/a val/{b,c}/", ("a b", 6, 3, 0)),
        ("train/{a,b} val/{a,b}/", ("a b", 6, 0, 0)),
        ("train/{a,b} val/images", ("a b", 6, 0, 0)),
        ("train/{a,b} val/a/{x,y}", ("a b", 6, 6, 0)),
        ("{a,b,Unknown}", ("a b", 6, 0, 3)),
        ("train/{a,b,unknown} val/{a,UNKNOWN}", ("a b", 6, 3, 6)),
        ("train/{a,b} unknown", ("a b", 6, 0, 3)),
        ("known/{a,b} unknown review .fobor-sorted", ("a b", 6, 0, 3)),
        ("{bullet_train,test_tube,valve}", ("bullet_train test_tube valve", 9, 0, 0)),
        ("{bus,train}/{day1,day2}", ("bus train", 12, 0, 0)),
        ("{gloves,masks}", ("gloves masks", 6, 0, 0)),
        ("{a,b}/images", ("a b", 6, 0, 0)),
        ("good/{left,right}", ("good", 6, 0, 0)),
        ("bolts/{2024-05-01,2024-05-02}", ("bolts", 6, 0, 0)),
        ("{train,valid}/{a,b,Unlabeled}", ("a b", 6, 6, 0)),
        ("bolts bolts/more", ("bolts", 6, 0, 0)),
    ],
)
def test_folders(lay_out, patterns, expected):
    assert counts(read_classes(lay_out(patterns), None, None, 0)) == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("{bottle,cable}/{train,test}/good", "several data sets.*data/bottle"),
        ("{train2014,train2017,val2017}/{a,b}", "2 for training.*data/train2014"),
        ("{val,test}/{a,b}", "none for training.*data/test"),
        ("{fold1,fold2}/{a,b}", "pass data/fold1"),
        ("train/{a,b} samples", "Pass data/train"),
        ("{train2017,val2017}", "train2017 has no class folders"),
        ("images masks", "no class folders"),
        ("images labels/{0,1,2}.txt", "no class folders"),
        ("images labels.xlsx", "labels.xlsx can't be read. Save it as CSV"),
        ("scans labels.csv", "no row of data/labels.csv has both"),
        ("train/a val/{a,b}", '"b" in data/val is not one of the training classes'),
    ],
)
def test_folders_that_are_unclear(lay_out, patterns, message):
    with pytest.raises(FoborError, match=native(message)):
        read_classes(lay_out(patterns), None, None, 0)


def test_the_classes_are_listed(lay_out, caplog):
    caplog.set_level(logging.INFO, "fobor")
    read_classes(lay_out("parts/{a,b}"), None, 2, 0)
    assert f"Classes in data{os.sep}parts, with their photos: a (2), b (2)." in caplog.messages


def test_a_classifiers_photos_leave_out_the_test_split_and_unknowns(lay_out):
    assert counts(read_unlabelled(lay_out("parts/{train,val,test} parts/train/unknown"), None, 2, 0)) == ("", 2, 3, 3)


def labelled(dataset):
    return {os.path.basename(photo.path): dataset.classes[photo.label] for photo in dataset.photos}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "file_name,label\nimages/0.jpg,hex bolt\nimages/1.jpg,nut\nimages/2.jpg,nut\n"),
        ("labels.csv", "0.jpg,hex bolt\n1.jpg,nut\n2.jpg,nut"),
        (
            "labels.csv",
            "\ufeffParts, May\r\n\r\nKlasse;Bild\r\nhex bolt;0.JPG\r\n;\r\nnut ;1.jpg\r\nＮut.;2.jpg\r\nSum;3",
        ),
        ("labels.csv", ",id,class_id,class\n0,2,1,nut\n1,1,1,nut\n2,000,0,hex bolt\n3,9,1,nut\n"),
        ("labels.csv", "filename, hex bolt, nut\n0.jpg, 1, 0\n1.jpg, 0, 1\n2.jpg, 0, 1\n"),
        ("labels.tsv", "path\tlabel\tnote\nC:\\x\\images\\0.jpg\thex bolt\ta, b\n/x/1.jpg\tnut\t\n./2.jpg\tnut\t\n"),
        ("labels.txt", '0.jpg "hex bolt"\n1.jpg nut\n2.jpg nut\n'),
        ("labels.json", '{"0.jpg": "hex bolt", "1.jpg": "nut", "2.jpg": "nut"}'),
        (
            "images/metadata.jsonl",
            "".join(f'{{"file_name": "{n}.jpg", "label": "{"nut" if n else "hex bolt"}"}}\n' for n in range(3)),
        ),
    ],
)
def test_tables(lay_out, name, text):
    data = lay_out("images", **{name: text})
    for source in (data, f"{data}/{name}"):
        assert labelled(read_classes(source, None, None, 0)) == {"0.jpg": "hex bolt", "1.jpg": "nut", "2.jpg": "nut"}


@pytest.mark.parametrize(
    ("patterns", "texts", "expected"),
    [
        ("{0,1,2,3}.jpg", {"t.csv": "file,label\n0.jpg,a\n1.jpg,Unknown\n2.jpg,\n3.jpg,N/A\n4.jpg,a"}, ("a", 1, 0, 1)),
        ("scans", {"t.csv": "file,label,split\n0.jpg,a,train\n1.jpg,a,valid\n2.jpg,b,test"}, ("a", 1, 1, 0)),
        ("bolts bolts/more", {"bolts/notes.txt": "bolts/0.jpg blurred\nbolts/1.jpg dark"}, ("bolts", 6, 0, 0)),
        ("good", {"sizes.txt": "0.jpg 512\n1.jpg 713\n2.jpg 640"}, ("good", 3, 0, 0)),
        ("scans", {"t.csv": "file,kind\n0.jpg,a\n1.jpg,b\n2.jpg,b"}, ("a b", 3, 0, 0)),
        ("{train,test}", {"train.csv": "id,y\n0,a\n1,b", "sample_submission.csv": "id,y\n0,a"}, ("a b", 2, 0, 0)),
        ("x/images", {"x/train.txt": "0.jpg 0\n1.jpg 1", "x/val.txt": "2.jpg 1"}, ("0 1", 2, 1, 0)),
        ("{train,valid}", {f"{split}/t.csv": "0.jpg,a\n1.jpg,b" for split in ("train", "valid")}, ("a b", 2, 2, 0)),
        ("{day1,day2}", {"t.csv": "file,label\nday1/0.jpg,a\nday1/1.jpg,b\nday2/0.jpg,a"}, ("a b", 3, 0, 0)),
        ("{a,b}", {"t.csv": "file,label\na/0.jpg,0\nb/0.jpg,1", "notes.txt": b"\xff"}, ("a b", 6, 0, 0)),
    ],
)
def test_tables_among_folders(lay_out, patterns, texts, expected):
    assert counts(read_classes(lay_out(patterns, **texts), None, None, 0)) == expected


@pytest.mark.parametrize(
    ("patterns", "text", "message"),
    [
        ("images", "0.jpg,a\n1.jpg,b\n0.jpg,b", '0.jpg is "a" in row 1 .* "b" in row 3'),
        ("images", "file,colour,size\n0.jpg,red,big\n1.jpg,red,small\n2.jpg,blue,big", 'headed "label"'),
        ("images", "file,label,by\n0.jpg,,Ann\n1.jpg,,Ann", 'headed "label"'),
        ("images", "n,file,taken\n1,0.jpg,2024-05-01\n2,1.jpg,2024-05-01", 'headed "label"'),
        ("images", '0.jpg,a\n1.jpg,"b\n2.jpg,b', "row 2 .* is not one name"),
        ("{a,b}", "file,label\na/0.jpg,a\na/1.jpg,b\nb/0.jpg,b", "give different classes"),
        ("images", "0.jpg,a\n7.jpg,b", 'no photo of "b".*7.jpg in row 2'),
        ("images", "0.jpg,é".encode("cp1252"), "Save it as UTF-8"),
        ("{images1,images2}", "0.jpg,a\n1.jpg,b", "row 1 .* could be .*images1/0.jpg or .*images2/0.jpg"),
        ("{x,y}", "file,label\nx/0.jpg,a\nx/1.jpg,b\ny/0.jpg,a", "pass data/t.csv"),
    ],
)
def test_tables_that_are_unclear(lay_out, patterns, text, message):
    with pytest.raises(FoborError, match=native(message)):
        read_classes(lay_out(patterns, **{"t.csv": text}), None, None, 0)


@pytest.mark.parametrize("folder", ["images", "scans"])
@pytest.mark.parametrize("line", ['{"file": "1.jpg", "label": "b"', "[1]"])
def test_a_bad_line_of_json_is_named(lay_out, folder, line):
    data = lay_out(folder, **{"m.jsonl": f'{{"file": "0.jpg", "label": "a"}}\n\n{line}\n'})
    for source in (data, f"{data}/m.jsonl"):
        with pytest.raises(FoborError, match=native(r"line 3 of data/m\.jsonl is not")):
            read_classes(source, None, None, 0)


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize("closed", ["data", "data/b", "data/b/more", "elsewhere"])
def test_a_folder_that_may_not_be_read_is_named(lay_out, closed):
    lay_out("{a,b} b/more")
    os.makedirs("elsewhere/c")
    os.symlink("../elsewhere/c", "data/c")
    open("elsewhere/c/0.jpg", "w").close()
    read_classes("data", None, None, 0)  # this loads every module while all may be read
    user = os.geteuid()
    os.chmod(".", 0o755)
    os.chmod(closed, 0)
    os.seteuid(user or 65534)  # root may read anything
    try:
        named = "data/c" if closed == "elsewhere" else closed
        for read in (lambda: read_classes("data", None, None, 0), lambda: photos_by_class("data", ["a"])):
            with pytest.raises(FoborError, match=f"^{named} can't be read: permission denied"):
                read()
    finally:
        os.seteuid(user)
        os.chmod(closed, 0o755)
