"""train, export and demo."""

import time
from typing import Any

import click

import fobor
from fobor.cli.options import PATH, given, say
from fobor.cli.updating import false_accept_option


def _region(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        left, top, right, bottom = map(float, (text or "0,0,1,1").split(","))
    except ValueError:
        raise click.BadParameter("use four shares of the photo, such as 0.25,0,0.75,1.") from None
    return left, top, right, bottom


def _pairs(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise click.BadParameter("use NAME=VALUE, such as beta=0.5.")
    return {name.strip().replace("-", "_"): value for name, _, value in (text.partition("=") for text in texts)}


def _percentile(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None or text == "off" else float(text)
    except ValueError:
        raise click.BadParameter("use a percentile, such as 90, or off.") from None


@click.command()
@click.argument("data", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="MODEL", help="The model folder to write.")
@click.option(
    "--method", help="How prompts are tuned: locoop (default), coop, sct, mambo, fa, zero-shot, features or classifier."
)
@click.option(
    "--no-fobor", is_flag=True, help="Tune without FoBoR's two losses, for background and for confusable patches."
)
@click.option("--recipe", help="auto (default), or paper for the published training.")
@click.option("--backbone", help="An open_clip name (default ViT-B-16-SigLIP2), or timm/NAME, which has no text.")
@click.option("--small", is_flag=True, help="A small, quick encoder for small devices. It does not read class names.")
@click.option(
    "--scout/--no-scout",
    default=None,
    help="Add a small encoder that passes plainly known photos alone, for speed. Default: beside the default backbone.",
)
@click.option(
    "--size", type=int, metavar="PIXELS", help="The side that photos are reduced to, such as 448 for fine defects."
)
@click.option(
    "--weights", metavar="TAG_OR_FILE", help="Default: the backbone's first tag, which is OpenAI's where they made one."
)
@click.option("--epochs", type=int, help="In place of the recipe's length.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--shots", type=int, help="Use a sample of this many photos a class.")
@click.option("--class-names", type=PATH, help='A file of "folder,words" lines.')
@click.option("--val", type=PATH, help="Class folders of more known photos, used only for the threshold.")
@click.option("--frame", help="crop keeps the central square, and whole all of the photo. Default: the backbone's way.")
@click.option(
    "--region", callback=_region, metavar="L,T,R,B", help="Use only this part of every photo, as shares of it."
)
@click.option("--items", is_flag=True, help="Class folders hold clips. Learn each thing that passes in them.")
@click.option("--prompts", type=PATH, help="Take the prompts from a research program's checkpoint, and tune none.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    callback=_pairs,
    metavar="NAME=VALUE",
    help="Change a setting, such as steps=20.",
)
@click.option("--device", help="auto (default), cpu or cuda:N.")
def train(data: str, output: str, no_fobor: bool, scout: bool | None, **options: Any) -> None:
    """Make a model from DATA, which holds a folder of photos for each class, or photos with boxes.

    It tunes the prompts: the sentences by which a pretrained image and text encoder, the backbone, knows each class.
    """
    started = time.perf_counter()
    fobor.train(data, output, fobor=not no_fobor, scout=scout, **given(options))
    say(f"Wrote the model {output} in {time.perf_counter() - started:.0f} s.")


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, metavar="BUNDLE", help="The bundle folder to write.")
@click.option(
    "--score",
    help="How photos are scored: auto (default), which is fused, or a paper's score. Those are mcm (maximum concept "
    "matching), gl-mcm (with patches too), r-mcm, neglabel, msp (maximum softmax probability), energy and max-logit.",
)
@click.option("--temperature", type=float, help="Divide similarities by this before a softmax. Default: 1.")
@click.option(
    "--react",
    callback=_percentile,
    metavar="PERCENTILE|off",
    help="Clip the encoder's largest activations there (ReAct). Default: off.",
)
@click.option("--react-level", type=float, help="Clip activations at this value.")
@click.option("--bats", type=float, metavar="DEVIATIONS", help="Clip each channel to its mean, plus or minus this.")
@click.option("--ash", type=float, metavar="PERCENT", help="Drop this share of each photo's smallest activations.")
@click.option("--tta", is_flag=True, help="Test-time augmentation: average four views, at four times the cost.")
@click.option("--accept", type=float, help="The share of new known photos that should pass. Default: 0.95.")
@false_accept_option
@click.option("--per-class", is_flag=True, help="Give a class its own threshold where it has photos enough.")
@click.option("--unknown", type=PATH, multiple=True, help="Examples of unknowns, to learn from and to measure by.")
@click.option("--keep-suspects", is_flag=True, help="Also fit on the photos that do not look like their class.")
@click.option("--fresh", is_flag=True, help="Drop what the bundle in the way has had from teach and calibrate.")
@click.option("--target", help="cpu or gpu. Default: this machine's kind.")
@click.option("--precision", help="auto (default: int8 for a CPU, fp16 for a GPU), fp32, fp16 or int8.")
@click.option("--fast", is_flag=True, help="A smaller input: more speed, for a little accuracy.")
@click.option("--all-patches", is_flag=True, help="Never merge a photo's similar patches: slower, and a little surer.")
@click.option("--no-scout", is_flag=True, help="Leave out the model's scout, so that every photo takes the same time.")
@click.option(
    "--inspect/--no-inspect",
    default=None,
    help="Check each patch for small defects. Default: for one class whose photos are alike.",
)
@click.option("--trt", is_flag=True, help="Also build an engine for TensorRT, NVIDIA's GPU runtime.")
@click.option("--compute-capability", metavar="X.Y", help="Build that engine for another GPU, with TensorRT-RTX.")
def export(model: str, output: str, inspect: bool | None, **options: Any) -> None:
    """Make a bundle from MODEL: a folder that holds the whole detector, and runs without PyTorch."""
    started = time.perf_counter()
    bundle = fobor.export_bundle(model, output, inspect=inspect, **given(options))
    kind = f"{bundle.manifest.score}, {bundle.manifest.precision}, {bundle.size / 1e6:.0f} MB"
    say(f"Wrote the bundle {output} ({kind}) in {time.perf_counter() - started:.0f} s.")


@click.command()
@click.argument("classes", type=PATH, required=False)
@click.argument("photos", type=PATH, nargs=-1)
@click.option("-o", "--output", type=PATH, help="The folder for all that it makes. Default: fobor-output.")
def demo(classes: str | None, photos: tuple[str, ...], output: str | None) -> None:
    """Train on CLASSES, export, and sort PHOTOS, in one go. With neither, use sample photos."""
    say(fobor.run_demo(classes, photos, **given({"output": output})))
