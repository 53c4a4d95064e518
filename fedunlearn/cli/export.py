"""`fedunlearn export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out
from fedunlearn.federation.export import export_model
from fedunlearn.store.federation import Federation


def export(
    directory: options.Directory,
    file: Annotated[Path, Argument(metavar="FILE.safetensors", help="Where to write.")],
    force: Annotated[bool, Option("--force", help="Export although a request is open.")] = False,
) -> None:
    """Write the current model's weights for torchvision."""
    federation = Federation(directory)
    with federation.lock():
        export_model(federation, file, force=force)
    out.print(f"Wrote {file}.")
