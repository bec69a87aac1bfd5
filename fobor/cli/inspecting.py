"""eval, explain, bench, info, check and completion."""

from collections.abc import Callable
from typing import Any

import click

import fobor
from fobor.cli.options import PATH, engine_options, given

# The exit status of an evaluation that misses a limit. The statuses 1 and 2 stand for mistakes.
SHORTFALL_STATUS = 3

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _show(found: Any, as_json: bool, wording: Callable[[Any], str] = str) -> None:
    import json
    from dataclasses import asdict

    plain = found.as_dict() if hasattr(found, "as_dict") else found
    click.echo(json.dumps(plain, indent=2, default=asdict) if as_json else wording(found))


@click.command("eval")
@click.argument("bundle", type=PATH)
@click.option("--known", type=PATH, required=True, help="Class folders of known photos, or an image list.")
@click.option(
    "--unknown", type=PATH, multiple=True, metavar="[NAME=]PATH", help="Unknown photos: a folder or list. Repeatable."
)
@click.option("--min-accept", type=float, metavar="SHARE", help="Exit with status 3 if fewer known photos pass.")
@click.option("--max-false-accept", type=float, metavar="SHARE", help="Exit with status 3 if more unknown ones pass.")
@click.option("--root", type=PATH, help="The folder that the image lists' paths start from.")
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write a page to look at.")
@json_option
@engine_options
def evaluate(bundle: str, as_json: bool, **options: Any) -> None:
    """Count the known and the unknown photos that BUNDLE would pass."""
    evaluation = fobor.evaluate(bundle, **given(options))
    _show(evaluation, as_json)
    if evaluation.shortfalls:
        raise click.exceptions.Exit(SHORTFALL_STATUS)


@click.command()
@click.argument("source", type=PATH, metavar="BUNDLE|MODEL")
@click.argument("photo", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="FILE.png", help="Write the picture there.")
@click.option("--label", help="With a model: the photo's class. Default: its folder's name.")
@json_option
def explain(source: str, photo: str, as_json: bool, **options: Any) -> None:
    """Show why BUNDLE gave PHOTO its verdict, or what MODEL's training makes of it."""
    _show(fobor.explain(source, photo, **given(options)), as_json)


@click.command()
@click.argument("bundle", type=PATH)
@click.argument("photos", type=PATH, nargs=-1)
@click.option("--seconds", type=float, help="How long to time each engine. Default: 5.")
@json_option
def bench(bundle: str, as_json: bool, **options: Any) -> None:
    """Time BUNDLE on each usable engine, on PHOTOS or on generated JPEGs."""
    _show(fobor.bench(bundle, **given(options)), as_json, _timings_table)


def _timings_table(timings: list[Any]) -> str:
    lines = [f"{'engine':12} {'photos/s':>9} {'latency':>10} {'start-up':>9} {'memory':>9}  device, precision"]
    for t in timings:
        figures = f"{t.photos_per_second:9.1f} {t.latency_ms:7.1f} ms {t.start_up_seconds:7.1f} s {t.memory_mb:6.0f} MB"
        outcome = f"on {t.device}: {t.error}" if t.error else f"{figures}  {t.device}, {t.precision}"
        lines.append(f"{t.engine:12} {outcome}")
    return "\n".join(lines)


@click.command()
@click.argument("bundle", type=PATH, required=False)
@click.argument("photos", type=PATH, nargs=-1)
@click.option("--check", is_flag=True, help="The same as `fobor check`.")
@json_option
def info(as_json: bool, **options: Any) -> None:
    """Show the usable devices and engines, and what BUNDLE holds."""
    found = fobor.info(**options)
    _show(found, as_json, _info_lines)
    if any(check.outcome == "failed" for check in found.get("checks", ())):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("bundle", type=PATH, required=False)
@click.argument("photos", type=PATH, nargs=-1)
@json_option
@click.pass_context
def check(context: click.Context, /, **options: Any) -> None:
    """Build, verify and time each engine, on BUNDLE or on random weights."""
    context.invoke(info, check=True, **options)


def _info_lines(found: dict[str, Any]) -> str:
    lines = [f"fobor {found['version']}", f"system: {found['system']}", f"libraries: {', '.join(found['libraries'])}"]
    lines += [f"{device}: {details}" for device, details in found["devices"].items()]
    for row in found["engines"]:
        state = f"not usable: {row['obstacle']}" if row["obstacle"] else "usable"
        lines.append(f"{row['engine']} on {row['device']}: {state}")
    for name, value in found.get("bundle", {}).items():
        if value not in (None, []):
            lines.append(f"{name.replace('_', ' ')}: {', '.join(value) if isinstance(value, list) else value}")
    return "\n".join([*lines, *map(str, found.get("checks", ()))])


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes fobor's commands in SHELL."""
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "fobor", "_FOBOR_COMPLETE").source())
