"""Imports between the parts point one way."""

import re

import pytest

from tests.helpers import ROOT

MAY_IMPORT = {
    "network": set(),
    "calib": set(),
    "runtime": {"network"},
    "toolkit": {"network", "calib", "runtime"},
    "export": {"network", "calib", "runtime", "toolkit"},
    "analysis": {"network", "calib", "runtime", "toolkit"},
    "cli": {"export", "analysis"},
}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_it_may(part):
    source = "".join(path.read_text() for path in (ROOT / "fobor" / part).rglob("*.py"))
    assert set(re.findall(r"(?:from|import) fobor\.(\w+)", source)) & set(MAY_IMPORT) <= MAY_IMPORT[part] | {part}
