"""`fedunlearn central` and `fedunlearn experiment`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedunlearn.cli import options
from fedunlearn.cli.display import out, progress_bars, show_table
from fedunlearn.configuration import gather
from fedunlearn.evidence.metrics import METRICS, metric_name
from fedunlearn.methods import CENTRAL_DEFAULT

COLUMNS = {
    "forgetting_score": ".3f",
    "f1": ".3f",
    "seconds": ".1f",
    "forget_accuracy": ".1%",
    "loss_distance": ".3f",
}


def central(
    directory: Annotated[Path, Argument(metavar="DIR", help="For the splits, models and results.")],
    dataset: options.Dataset = None,
    method: Annotated[
        list[str] | None, Option(metavar="NAME", help="As for forget (sbs-sbc). Repeatable.")
    ] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE.safetensors", help="Unlearn from this trained model.")
    ] = None,
    records: Annotated[
        Path | None, Option(metavar="FILE", help="The ids to forget (a random 2.5%).")
    ] = None,
    seed: options.Seed = None,
    images: Annotated[
        bool, Option("--images", help="Draw the neighbours even if the data set is your own.")
    ] = False,
    as_json: options.Json = False,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Unlearn without a federation, and compare with the original and a retrained model."""
    from fedunlearn.benchmark.central.job import RESULTS, run_central

    files = {"weights.original": weights, "forget.records": records}
    flags = {key: str(path) for key, path in files.items() if path}
    given = gather(config, pairs or [], dataset=dataset, seed=seed, **flags)
    names = [name.strip() for text in method or [CENTRAL_DEFAULT] for name in text.split(",")]
    with progress_bars() as report:
        document = run_central(directory, list(dict.fromkeys(names)), given, report, images=images)
    if as_json:
        print(json.dumps(document, indent=2))
        return

    def cells(row: dict[str, object]) -> list[str]:
        figures = ((row.get(key), form) for key, form in COLUMNS.items())
        return [
            str(row["method"]),
            *("diverged" if v is None else format(v, f) for v, f in figures),
        ]

    results = document["results"]
    show_table(["Method", *(METRICS[metric_name(key)] for key in COLUMNS)], map(cells, results))
    out.print(
        f"On the test split. With {document['records']['forget']} records to forget, the score's "
        f"standard error is {results[0]['standard_error']:.3f}.\nA low score is no proof of "
        "forgetting: the last two columns should be near the retrained model's too.\n"
        f"Results and the paths of the weights: {directory / RESULTS}"
    )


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
    from fedunlearn.benchmark.experiment.grid import read_grid
    from fedunlearn.benchmark.experiment.runner import run_grid

    grid = read_grid(file, gather(config, pairs or []), seeds=seeds or [], datasets=datasets or [])
    with progress_bars() as report:
        files = run_grid(grid, directory, report)
    out.print(next(path for path in files if path.suffix == ".md").read_text(encoding="utf-8"))
    out.print(f"Wrote {', '.join(map(str, files))}.")
