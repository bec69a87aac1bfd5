"""serve-batch and serve."""

from collections.abc import Callable
from typing import Any

import click

import fobor
from fobor.cli.options import PATH, engine_options, given, say


def result_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--where", is_flag=True, help="Add a map of what is unfamiliar, and a box around the worst of it."
        ),
        click.option(
            "--review",
            type=float,
            metavar="RATE",
            help='Give the most doubtful photos the verdict "review", such as 0.05.',
        ),
        click.option("--top", type=int, metavar="K", help="Add the runner-up classes, to K in all."),
    ):
        command = option(command)
    return command


def _regions(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str] | None:
    regions = {name.strip(): box for name, _, box in (text.rpartition("=") for text in texts)}
    if "" in regions or len(regions) < len(texts):
        raise click.BadParameter("give each region a name of its own, such as left=0,0,0.5,1.")
    return regions or None


@click.command("serve-batch")
@click.argument("bundle", type=PATH)
@click.argument("paths", type=PATH, nargs=-1)
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    metavar="FILE",
    help="A .csv, .jsonl or .parquet file, or - for CSV on standard output.",
)
@click.option("--list", "path_lists", type=PATH, multiple=True, help="A text file with one path a line.")
@click.option("--resume", is_flag=True, help="Finish an earlier run, and score again what has changed.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier result.")
@click.option(
    "--sort-into", type=PATH, metavar="DIR", help="File photos under known/CLASS, unknown, review and errors."
)
@click.option("--sort-mode", help="copy (default), link or hardlink.")
@click.option("--dry-run", is_flag=True, help="Show where --sort-into would file each photo, and file none.")
@click.option("--watch", is_flag=True, help="Keep scoring photos as they arrive, until Ctrl-C or SIGTERM.")
@click.option(
    "--every", type=float, metavar="SECONDS", help="Score one frame of a video or camera in each such period."
)
@click.option("--items", is_flag=True, help="Write one row for each thing that passes in a video or before a camera.")
@click.option(
    "--region",
    "regions",
    multiple=True,
    callback=_regions,
    metavar="NAME=L,T,R,B",
    help="Write a row for this part of every photo or frame, in shares of it or in pixels. Repeatable.",
)
@click.option("--publish", metavar="ADDRESS", help="Also send each row to mqtt://HOST/TOPIC, or to an http:// webhook.")
@click.option("--metrics", type=int, metavar="PORT", help="Give counts by class to Prometheus, on the loopback.")
@result_options
@click.option("--report", type=PATH, metavar="FILE.html", help="Also write a page to look at.")
@click.option("--ray", metavar="ADDRESS|local", help="Score on a Ray cluster.")
@engine_options
def serve_batch(bundle: str, paths: tuple[str, ...], output: str, report: str | None, **options: Any) -> None:
    """Write a row for every photo under PATHS.

    PATHS can also be video files, rtsp:// addresses and cameras such as /dev/video0, which get a row a frame.
    """
    if options["dry_run"] and click.get_current_context().find_root().params["quiet"]:
        raise click.UsageError("--quiet hides all that --dry-run shows. Leave one out.")
    if report:
        from fobor.analysis.report import check_report_path

        check_report_path(report)
        if output == "-":
            raise click.UsageError("--report reads the result file. Pass -o FILE.")
    say(fobor.serve_batch(bundle, paths, output, **given(options)))
    if report:
        fobor.report_results(bundle, output, report)


@click.command()
@click.argument("bundle", type=PATH)
@click.option("--host", help="The address to listen on. Default: 127.0.0.1. One that others can reach needs a token.")
@click.option("--port", type=int, help="Default: 8000.")
@click.option("--max-megabytes", type=float, help="Refuse a larger request with 413. Default: 32.")
@click.option(
    "--max-queue", type=int, help="Refuse requests with 503 while this many photos wait. Default: 128 on a CPU."
)
@click.option("--decode-megabytes", type=float, help="The memory that all photos being decoded share. Default: 800.")
@result_options
@engine_options
def serve(bundle: str, **options: Any) -> None:
    """Answer HTTP requests with BUNDLE: POST /predict, and GET /health, /metrics and /openapi.json.

    If the variable FOBOR_TOKEN is set, clients must send it as a bearer token.
    """
    fobor.serve(bundle, **given(options))
