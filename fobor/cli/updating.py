"""teach, review, calibrate and undo."""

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
@click.argument("paths", type=PATH, nargs=-1, metavar="[DIR | --unlabelled PATHS...]")
@click.option("--unknown", type=PATH, multiple=True, help="Examples of what should not pass. Repeatable.")
@click.option(
    "--unlabelled",
    is_flag=True,
    help="The PATHS are photos, clips or result files with no labels. Learn the unknowns that it can be sure of.",
)
@click.option("--items", is_flag=True, help="There are clips among the photos. Learn each thing that passes in them.")
@click.option("--forget", multiple=True, metavar="CLASS", help="Drop a class. Repeatable.")
@click.option("-o", "--output", type=PATH, metavar="NEW", help="Write the taught bundle there, and leave BUNDLE alone.")
@accept_option
@false_accept_option
@per_class_option
@click.option("--force", is_flag=True, help="Learn the photos even if the lesson would do harm.")
@click.option("--dry-run", is_flag=True, help="Report what the lesson would do, and change nothing.")
@engine_options
def teach(bundle: str, paths: tuple[str, ...], unlabelled: bool, per_class: bool | None, **options: Any) -> None:
    """Add photos, classes or examples of unknowns to BUNDLE.

    DIR holds a folder of photos for each class, old or new, or is a folder that serve-batch has sorted, or its
    result file. A lesson that would do harm is refused.
    """
    if not paths if unlabelled else len(paths) > 1:
        raise click.UsageError("Give one folder of classes, or --unlabelled with one or more paths.")
    options |= {"unlabelled": paths} if unlabelled else {"photos": paths[0] if paths else None}
    fobor.teach(bundle, per_class=per_class, **given(options))


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("paths", type=PATH, nargs=-1, required=True)
@click.option("--host", help="The address to listen on. Default: 127.0.0.1. One that others can reach needs a token.")
@click.option("--port", type=int, help="Default: 8100.")
@click.option(
    "--training",
    type=PATH,
    multiple=True,
    help="The model, or a folder of photos that BUNDLE has learned from, to show. Default: the models beside BUNDLE.",
)
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@engine_options
def review(bundle: str, paths: tuple[str, ...], no_browser: bool, **options: Any) -> None:
    """Open a page that asks about the most doubtful photos under PATHS, and teaches BUNDLE the answers.

    PATHS are photos, folders, clips or result files. If the variable FOBOR_TOKEN is set, the page asks for it.
    """
    fobor.review(bundle, paths, browser=not no_browser, **given(options))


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
