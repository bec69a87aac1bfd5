"""A model or a bundle is changed by one command at a time, and is whole whenever it is read."""

import errno
import os
import signal
import threading
from pathlib import Path

import pytest

from fobor import FoborError
from fobor.bundle import storage
from fobor.bundle.storage import Store
from tests.helpers import run_python

STORE = Store("bundle", dict[str, int])
WRITER = """
import os, sys
from pathlib import Path
from fobor.bundle.storage import Store
store, folder = Store("bundle", dict[str, int]), Path(sys.argv[1])
"""


def write(folder, number):
    with STORE.staging(folder) as staged:
        (staged / "weights").write_text(str(number))
        STORE.seal(staged, {"number": number})
    return folder


def test_changes_take_turns_and_leave_no_file_behind(tmp_path):
    folder = write(tmp_path / "bundle", 0)

    def count():
        for _ in range(5):
            with STORE.locked(folder):
                write(folder, STORE.read(folder)[0]["number"] + 1)

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (STORE.read(folder)[0], os.listdir(tmp_path)) == ({"number": 15}, ["bundle"])


def test_another_process_says_that_it_waits(tmp_path):
    code = WRITER + "import threading; threading.Timer(1, os._exit, [7]).start()\nwith store.locked(folder): pass"
    with STORE.locked(tmp_path / "bundle"):
        waiter = run_python(code, tmp_path / "bundle")
    assert (waiter.returncode, waiter.stderr.count("Another command is changing the bundle")) == (7, 1)


@pytest.mark.parametrize("dies_before", ["old", "bundle"])
def test_a_kill_during_the_swap_loses_nothing(tmp_path, dies_before):
    folder = write(tmp_path / "bundle", 1)
    code = f"""{WRITER}
rename = Path.rename
Path.rename = lambda path, target: os._exit(9) if target.name == "{dies_before}" else rename(path, target)
with store.staging(folder) as staged:
    store.seal(staged, {{"number": 2}})
"""
    assert run_python(code, folder).returncode == 9
    assert STORE.read(folder)[0] == {"number": 1}
    write(folder, 3)
    assert os.listdir(tmp_path) == ["bundle"]


def test_a_reader_overtaken_by_a_swap_reads_the_new_folder(tmp_path, monkeypatch):
    folder, file_digest = write(tmp_path / "bundle", 1), storage.file_digest

    def swap_first(path):
        monkeypatch.undo()
        write(folder, 2)
        return file_digest(path)

    monkeypatch.setattr(storage, "file_digest", swap_first)
    assert STORE.read(folder)[0] == {"number": 2}


def test_a_reader_between_the_renames_waits_for_the_new_folder(tmp_path, monkeypatch):
    folder, rename, seen = write(tmp_path / "bundle", 1), Path.rename, []
    reader = threading.Thread(target=lambda: seen.append(STORE.read(folder)[0]))

    def read_in_the_gap(path, target):
        rename(path, target)
        if target.name == "old":
            reader.start()
            reader.join(0.3)

    monkeypatch.setattr(Path, "rename", read_in_the_gap)
    write(folder, 2)
    reader.join()
    assert seen == [{"number": 2}]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_request_to_stop_ends_the_program_and_leaves_nothing(tmp_path, number):
    folder = write(tmp_path / "bundle", 1)
    code = f"""{WRITER}
import signal
signal.signal({number}, signal.SIG_DFL)
with store.staging(folder):
    signal.raise_signal({number})
"""
    assert run_python(code, folder).returncode == -number
    assert (STORE.read(folder)[0], os.listdir(tmp_path)) == ({"number": 1}, ["bundle"])


@pytest.mark.parametrize("line", ["(staged / 'a').write_bytes(big)", "save_file({'a': big}, staged / 'a')"])
def test_a_full_disk_is_named_and_the_old_folder_stays(tmp_path, line):
    folder = write(tmp_path / "bundle", 1)
    code = f"""{WRITER}
import numpy, resource
from safetensors.numpy import save_file
big = numpy.zeros(9000)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
with store.staging(folder) as staged:
    {line}
"""
    assert f"DiskFullError: {folder} can't be written (File too large)" in run_python(code, folder).stderr
    assert (STORE.read(folder)[0], os.listdir(tmp_path)) == ({"number": 1}, ["bundle"])


@pytest.fixture(params=["movable", "mount point", "busy"])
def placed(request, tmp_path, monkeypatch):
    """A folder that can be renamed, one that is known not to be, and one that turns out not to be."""
    folder, rename = write(tmp_path / "bundle", 1), Path.rename

    def refuse(path, target):
        if path == folder:
            raise OSError(errno.EBUSY, "busy")
        return rename(path, target)

    if request.param != "movable":
        monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(os.path, "ismount", lambda path: request.param == "mount point" and path == folder)
    return folder


def test_a_persons_files_are_carried_over_or_refused(placed):
    (placed / "notes").mkdir()
    (placed / "linked").symlink_to("notes")
    with (placed / "notes" / "rows.csv").open("w") as rows:
        with STORE.staging(placed, keep_others=True) as staged:
            (staged / "head").touch()
            STORE.seal(staged, {"number": 2})
        rows.write("later")
    assert (STORE.read(placed)[0], (placed / "linked" / "rows.csv").read_text()) == ({"number": 2}, "later")
    assert sorted(os.listdir(placed)) == ["bundle.json", "head", "linked", "notes"]
    assert os.listdir(placed.parent) == ["bundle"]
    with pytest.raises(FoborError, match="holds linked, which fobor did not write"):
        write(placed, 3)


def test_a_kill_while_files_are_moved_into_a_mount_point_is_made_good(tmp_path):
    folder = write(tmp_path / "bundle", 1)
    code = f"""{WRITER}
os.path.ismount, replace = lambda path: path == folder, os.replace
os.replace = lambda path, target: os._exit(9) if target == folder / "bundle.json" else replace(path, target)
with store.staging(folder) as staged:
    (staged / "weights").write_text("2")
    store.seal(staged, {{"number": 2}})
"""
    assert run_python(code, folder).returncode == 9
    assert STORE.read(folder)[0] == {"number": 2}
