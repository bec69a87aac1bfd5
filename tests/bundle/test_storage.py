"""A model or a bundle is changed by one command at a time, and is whole whenever it is read."""

import errno
import os
import signal
import threading

import pytest

from fobor import FoborError
from fobor.bundle import storage
from fobor.bundle.storage import Store
from fobor.system import locking
from tests.helpers import run_python
from tests.platforms import needs_limits, needs_links, needs_signals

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


@pytest.mark.parametrize("name", ["bundle", pytest.param("link", marks=needs_links)])
def test_a_writer_waits_for_the_lock_under_any_name(tmp_path, name):
    folder = write(tmp_path / "bundle", 1)
    if name == "link":
        (tmp_path / name).symlink_to(folder)
    writer = threading.Thread(target=write, args=(folder, 2))
    with STORE.locked(tmp_path / name):
        writer.start()
        writer.join(0.5)
        assert (writer.is_alive(), STORE.read(folder)[0]) == (True, {"number": 1})
    writer.join()
    assert STORE.read(folder)[0] == {"number": 2}


def test_taking_the_lock_again_spares_the_change_that_is_being_written(tmp_path):
    with STORE.staging(folder := tmp_path / "bundle") as staged:
        (staged / "weights").write_text("1")
        with STORE.locked(folder):
            STORE.seal(staged, {"number": 1})
    assert list(STORE.read(folder)[1]) == ["weights"]


def test_a_lock_on_a_file_that_its_last_holder_has_removed_does_not_count(tmp_path, monkeypatch):
    """Otherwise the next command would make a new file and lock that, and both would go ahead."""
    fcntl = pytest.importorskip("fcntl")
    flock, file = fcntl.flock, tmp_path / ".bundle.lock"

    def lock_as_it_is_removed(*arguments):
        monkeypatch.undo()
        file.unlink()
        file.touch()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", lock_as_it_is_removed)
    with STORE.locked(tmp_path / "bundle"), pytest.raises(locking.Timeout):
        locking.FileLock(file).acquire(0)
    assert fcntl.flock is flock


def test_another_process_says_that_it_waits(tmp_path):
    code = WRITER + "import threading; threading.Timer(1, os._exit, [7]).start()\nwith store.locked(folder): pass"
    with STORE.locked(tmp_path / "bundle"):
        waiter = run_python(code, tmp_path / "bundle")
    assert (waiter.returncode, waiter.stderr.count("Another command is changing the bundle")) == (7, 1)


@pytest.mark.parametrize(("dies_before", "number"), [("ready", 1), ("weights", 2), ("bundle.json", 2)])
def test_a_kill_during_the_swap_leaves_the_old_folder_or_the_new(tmp_path, dies_before, number):
    folder = write(tmp_path / "bundle", 1)
    code = f"""{WRITER}
with store.staging(folder) as staged:
    (staged / "weights").write_text("2")
    store.seal(staged, {{"number": 2}})
    die = lambda event, given: event == "os.rename" and Path(given[1]).name == "{dies_before}" and os._exit(9)
    sys.addaudithook(die)
"""
    assert run_python(code, folder).returncode == 9
    assert STORE.read(folder)[0] == {"number": number}
    with STORE.locked(folder):
        assert ((folder / "weights").read_text(), STORE.read(folder)[0]) == (str(number), {"number": number})
    assert (os.listdir(tmp_path), sorted(os.listdir(folder))) == (["bundle"], ["bundle.json", "weights"])


def test_a_reader_overtaken_by_a_swap_reads_the_new_folder(tmp_path, monkeypatch):
    folder, digest = write(tmp_path / "bundle", 1), storage.digest

    def swap_first(*values):
        monkeypatch.undo()
        write(folder, 2)
        return digest(*values)

    monkeypatch.setattr(storage, "digest", swap_first)
    assert STORE.read(folder)[0] == {"number": 2}


def test_a_swap_waits_for_a_file_that_a_reader_has_open_on_windows(tmp_path, monkeypatch):
    folder, replace, seen = write(tmp_path / "bundle", 1), os.replace, []

    def refuse_twice(source, target):
        if target.parent == folder and len(seen) < 2:
            seen.append(STORE.read(folder)[0])
            error = PermissionError(errno.EACCES, "The file is being used by another process")
            error.winerror = 32
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_twice)
    write(folder, 2)
    assert (seen, (folder / "weights").read_text()) == ([{"number": 2}] * 2, "2")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@needs_signals
def test_a_request_to_stop_ends_the_program_and_leaves_nothing(tmp_path, name):
    folder, number = write(tmp_path / "bundle", 1), signal.Signals[name]
    code = f"""{WRITER}
import signal
signal.signal({number}, signal.SIG_DFL)
with store.staging(folder):
    signal.raise_signal({number})
"""
    assert run_python(code, folder).returncode == -number
    assert (STORE.read(folder)[0], os.listdir(tmp_path)) == ({"number": 1}, ["bundle"])


@pytest.mark.parametrize("line", ["(staged / 'a').write_bytes(big)", "save_file({'a': big}, staged / 'a')"])
@needs_limits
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


@pytest.fixture(params=[False, True], ids=["folder", "mount point"])
def placed(request, tmp_path, monkeypatch):
    folder = write(tmp_path / "bundle", 1)
    monkeypatch.setattr(os.path, "ismount", lambda path: request.param and path == folder)
    return folder


@needs_links
def test_a_persons_files_are_left_alone_or_refused(placed):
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
