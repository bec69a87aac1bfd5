"""Imports between the parts point one way."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT, run_python

# A part may import those before it. "fobor" is the public API, which imports them all.
PARTS = ("errors", "system", "inputs", "head", "network", "calib", "bundle", "runtime", "serving", "toolkit")
PARTS += ("teaching", "export", "analysis", "reviewing", "fobor", "cli", "__main__")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "fobor").rglob("*.py")
}


def imports_of(source):
    """The package's modules that some source imports, anywhere in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def rank(module):
    return PARTS.index(module.removeprefix("fobor.").partition(".")[0])


@pytest.mark.parametrize("source", ["import fobor", "from fobor import teach", "def f():\n    import fobor as api"])
def test_an_import_of_the_public_api_is_seen(source):
    assert list(imports_of(source)) == ["fobor"]


def test_a_part_imports_only_those_before_it():
    upward = [
        f"{module} imports {imported}"
        for module, path in MODULES.items()
        for imported in imports_of(path.read_text())
        if rank(imported) > rank(module)
    ]
    assert upward == []


def test_no_modules_import_one_another_in_a_circle():
    imports = {module: set(imports_of(path.read_text())) for module, path in MODULES.items()}
    assert set(TopologicalSorter(imports).static_order()) == set(imports)


def test_the_top_of_the_package_has_only_the_public_api_and_errors():
    assert {path.name for path in (ROOT / "fobor").glob("*.py")} == {"__init__.py", "__main__.py", "errors.py"}


def test_what_runs_on_the_device_needs_no_torch():
    ran = run_python(
        "import sys, fobor; fobor.teach, fobor.calibrate, fobor.undo, fobor.evaluate, fobor.suggest, fobor.review;"
        " print('torch' in sys.modules)"
    )
    assert ran.stdout == "False\n"
