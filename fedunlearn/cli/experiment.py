"""`fedunlearn experiment`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out, progress_bars
from fedunlearn.configuration import gather


def experiment(
    file: Annotated[Path, Argument(metavar="FILE.yaml", help="The grid to run.")],
    directory: Annotated[
        Path,
        Option("--out", metavar="DIR", help="For results and cached models (runs/experiments)."),
    ] = Path("runs", "experiments"),
    datasets: Annotated[
        list[str] | None, Option("--dataset", metavar="D", help="Run on this data. Repeatable.")
    ] = None,
    seeds: Annotated[
        list[int] | None, Option("--seed", metavar="S", min=0, help="Run this seed. Repeatable.")
    ] = None,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Run a grid of data sets, scenarios, methods, settings and seeds. It resumes."""
    from fedunlearn.experiment.grid import read_grid
    from fedunlearn.experiment.runner import run_grid

    grid = read_grid(file, gather(config, pairs or []), seeds=seeds or [], datasets=datasets or [])
    with progress_bars() as report:
        files = run_grid(grid, directory, report)
    out.print(next(path for path in files if path.suffix == ".md").read_text(encoding="utf-8"))
    out.print(f"Wrote {', '.join(map(str, files))}.")
