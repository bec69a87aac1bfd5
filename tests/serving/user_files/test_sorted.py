"""Sorted folders whose photos are replaced, moved or sorted again."""

import os
import shutil
from pathlib import Path

import pytest

from fobor.inputs.datasets.naming import folder_name
from fobor.serving import result_file, sorting
from tests.platforms import needs_links
from tests.serving.user_files.helpers import FRAMES, filed


@pytest.mark.parametrize("moment", ["append", "copy"])
def test_a_photo_replaced_before_it_is_filed_waits_for_its_own_verdict(serve, monkeypatch, moment):
    owner, name = (result_file.ResultFile, "__call__") if moment == "append" else (sorting.shutil, "copy2")
    original = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: (FRAMES[5].save("in/0.png"), original(*arguments))[1])
        serve(sort_into="sorted")
    assert filed() == ["known/class 1/1.png", "unknown/2.png"]
    serve(resume=True, sort_into="sorted")
    assert filed() == ["known/class 1/1.png", "unknown/0.png", "unknown/2.png"]


@pytest.mark.parametrize("mode", ["copy", pytest.param("link", marks=needs_links), "hardlink", "older mark"])
def test_a_second_sort_leaves_each_photo_under_its_new_verdict_only(serve, detector, mode, monkeypatch):
    options = {"sort_into": "sorted", "sort_mode": mode if mode in sorting.MODES else "copy", "overwrite": True}
    serve(**options)
    before = filed()
    if mode == "older mark":
        Path("sorted/.fobor-sorted").write_text("")
    with monkeypatch.context() as patch:
        patch.setattr(detector.rule, "thresholds", detector.rule.thresholds + 99)
        serve(dry_run=True, **options)
        assert filed() == before
        serve(**options)
    assert filed() == [f"unknown/{number}.png" for number in range(3)]
    serve(**options)
    assert (filed(), len(os.listdir("in"))) == (before, 3)


def test_a_photo_that_a_person_has_moved_stays_where_they_put_it(serve):
    serve(sort_into="sorted")
    shutil.move("sorted/unknown/2.png", "sorted/known/class 0")
    moved = filed()
    serve(sort_into="sorted", resume=True)
    assert filed() == moved


def test_sorting_a_sorted_folder_removes_no_input(serve, detector, monkeypatch):
    serve(sort_into="sorted")
    monkeypatch.setattr(detector.rule, "thresholds", detector.rule.thresholds - 99)
    serve("again.csv", "sorted/unknown", sort_into="sorted")
    assert "unknown/2.png" in filed()


def test_no_folder_has_the_name_of_a_windows_device():
    for label in ("CON", "nul", "Aux.1", "COM3", "lpt1 .x"):
        assert folder_name(label).startswith("_")
    assert [folder_name(label) for label in ("cone", "COM10")] == ["cone", "COM10"]
