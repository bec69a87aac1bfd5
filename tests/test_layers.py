"""Imports between the parts point one way."""

import re
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT, run_python

BELOW_STAGES = {"head", "calib", "runtime"}
MAY_IMPORT = {
    "head": set(),
    "calib": {"head"},
    "network": {"head"},
    "runtime": {"head", "calib", "network"},
    "stages": BELOW_STAGES,
    "toolkit": BELOW_STAGES | {"stages", "network"},
    "export": BELOW_STAGES | {"stages", "network", "toolkit"},
    "update": BELOW_STAGES | {"stages", "toolkit"},
    "analysis": BELOW_STAGES | {"stages", "network", "toolkit"},
    "server": {"runtime"},
    "cli": {"analysis", "runtime"},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_it_may(part):
    source = "".join(path.read_text() for path in (ROOT / "fobor" / part).rglob("*.py"))
    assert set(re.findall(r"(?:from|import) fobor\.(\w+)", source)) & set(MAY_IMPORT) <= MAY_IMPORT[part] | {part}


def test_no_modules_import_one_another_in_a_circle():
    imports = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): re.findall(
            r"(?m)^ *from (fobor\.\S+) import", path.read_text()
        )
        for path in (ROOT / "fobor").rglob("*.py")
    }
    assert set(TopologicalSorter(imports).static_order()) >= set(imports)


def test_what_runs_on_the_device_needs_no_torch():
    ran = run_python(
        "import sys, fobor; fobor.teach, fobor.calibrate, fobor.undo, fobor.evaluate; print('torch' in sys.modules)"
    )
    assert ran.stdout == "False\n"
