"""teach, calibrate and undo."""

from typing import Any

import click

import fobor
from fobor.cli.options import PATH, engine_options, given, say

accept_option = click.option(
    "--accept", type=float, metavar="SHARE", help="The share of known photos that should pass. Default: the bundle's."
)
false_accept_option = click.option(
    "--max-false-accept",
    type=float,
    metavar="SHARE",
    help="Set the threshold so that about this share of the examples of unknowns pass.",
)
per_class_option = click.option(
    "--per-class/--no-per-class",
    default=None,
    help="Give a class its own threshold where it has photos enough. Default: as the bundle does.",
)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("photos", type=PATH, required=False, metavar="[DIR]")
@click.option("--unknown", type=PATH, multiple=True, help="Examples of what should not pass. Repeatable.")
@click.option("--forget", multiple=True, metavar="CLASS", help="Drop a class. Repeatable.")
@click.option("-o", "--output", type=PATH, metavar="NEW", help="Write the taught bundle there, and leave BUNDLE alone.")
@accept_option
@false_accept_option
@per_class_option
@click.option("--force", is_flag=True, help="Learn the photos even if the lesson would do harm.")
@click.option("--dry-run", is_flag=True, help="Report what the lesson would do, and change nothing.")
@engine_options
def teach(bundle: str, photos: str | None, per_class: bool | None, **options: Any) -> None:
    """Add photos, classes or examples of unknowns to BUNDLE.

    DIR holds a folder of photos for each class, old or new, or is a folder that serve-batch has sorted, or its
    result file. A lesson that would do harm is refused.
    """
    fobor.teach(bundle, photos, per_class=per_class, **given(options))


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("known", type=PATH, nargs=-1)
@click.option("--unknown", type=PATH, multiple=True, help="Unknown photos, to show what the change does to them.")
@accept_option
@false_accept_option
@per_class_option
@click.option("--force", is_flag=True, help="Take the photos as known even if most of them do not seem so.")
@engine_options
def calibrate(bundle: str, known: tuple[str, ...], per_class: bool | None, **options: Any) -> None:
    """Reset BUNDLE's threshold, from new KNOWN photos or for another goal."""
    fobor.calibrate(bundle, known, per_class=per_class, **given(options))


@click.command()
@click.argument("bundle", type=PATH)
def undo(bundle: str) -> None:
    """Take back the last teach or calibrate of BUNDLE."""
    manifest = fobor.undo(bundle).manifest
    say(
        f"{bundle} has {len(manifest.classes)} classes and the threshold {manifest.calibration.threshold:.6g} again. "
        "Undoing once more brings the change back."
    )
