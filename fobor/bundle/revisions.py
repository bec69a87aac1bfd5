"""Writing a changed bundle whole, with the state before the change kept inside it for `fobor undo`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fobor.bundle.bundle import BUNDLES, PREVIOUS, PREVIOUS_MANIFEST, Bundle, Manifest
from fobor.errors import check
from fobor.system.files import PathLike, file_digest


@dataclass(frozen=True)
class _Record:
    """The content of previous.json: the manifest and the files before the last change."""

    manifest: Manifest
    files: list[str]


def revise(bundle: Bundle, manifest: Manifest, write: Callable[[Path], None], output: Path | None = None) -> Bundle:
    """The bundle with a new manifest, and with the files that `write` puts in a folder in place of its own.

    It replaces the bundle, unless there is an `output`. The caller holds the bundle's lock.
    """
    target, own = output or bundle.folder, [name for name in bundle.files if not name.startswith(PREVIOUS)]
    with BUNDLES.staging(target, keep_others=output is None) as folder:
        write(folder)
        for name in own:
            if not (folder / name).exists():
                shutil.copyfile(bundle.path(name), folder / name)
            elif file_digest(folder / name) != bundle.files[name]:
                shutil.copyfile(bundle.path(name), folder / f"{PREVIOUS}{name}")
        (folder / PREVIOUS_MANIFEST).write_bytes(msgspec.json.encode(_Record(bundle.manifest, own)))
        BUNDLES.seal(folder, manifest)
        check(
            output is not None or BUNDLES.stated_checksum(target) == bundle.checksum,
            f"another program has replaced {target} meanwhile, so it is left as it is now. Run the command again.",
        )
    return Bundle.open(target)


def undo(bundle: PathLike) -> Bundle:
    """Put a bundle back as it was before its last teach or calibrate. Undoing again brings that change back."""
    with BUNDLES.locked(Path(bundle)):
        opened = Bundle.open(bundle)
        check(
            PREVIOUS_MANIFEST in opened.files,
            f"{bundle} has not been changed since its export, so there is nothing to undo.",
        )
        try:
            record = msgspec.json.decode(opened.path(PREVIOUS_MANIFEST).read_bytes(), type=_Record)
        except msgspec.DecodeError as error:
            raise BUNDLES.damaged(opened.folder, f"{PREVIOUS_MANIFEST} is not valid ({error})") from None

        def restore(folder: Path) -> None:
            for name in record.files:
                if f"{PREVIOUS}{name}" in opened.files:
                    shutil.copyfile(opened.path(f"{PREVIOUS}{name}"), folder / name)

        return revise(opened, record.manifest, restore)
