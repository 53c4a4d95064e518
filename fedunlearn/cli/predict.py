"""`fedunlearn predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out, show_notice
from fedunlearn.configuration import gather
from fedunlearn.formatting import counted


def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A federation, a site's directory or an export.")
    ],
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="An image, a folder, a CSV manifest or an .npz.")
    ],
    file: Annotated[Path, Option("--out", metavar="FILE.csv", help="Where to write.")],
    split: Annotated[str | None, Option(metavar="NAME", help="Only this split of IMAGES.")] = None,
    force: Annotated[bool, Option("--force", help="Predict although a request is open.")] = False,
    factory: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="Let an export run this code of yours.")
    ] = None,
    pairs: options.Pairs = None,
) -> None:
    """Write each image's label, and its probability for each class. No labels are needed."""
    given = gather(None, pairs or [])

    from fedunlearn.api.prediction import load, write_predictions

    predictor = load(model, force=force, factory=factory)
    count = write_predictions(predictor, images, file, split, given, show_notice)
    out.print(f"Wrote {file}, for {counted(count)}.")
