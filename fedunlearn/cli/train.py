"""`fedunlearn train`."""

from typing import Annotated

from typer import Option

from fedunlearn.api.federation import Federation
from fedunlearn.cli import options
from fedunlearn.cli.display import out, progress_bars, show_score
from fedunlearn.configuration import gather, split_off
from fedunlearn.report.figures import describe_progress
from fedunlearn.store.federation import exists


def train(
    directory: options.Directory,
    dataset: options.Dataset = None,
    clients: Annotated[int | None, Option(metavar="K", help="How many clients (10).")] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="Rounds in total (20).")] = None,
    seed: options.Seed = None,
    strategy: options.Strategy = None,
    config: options.Config = None,
    pairs: options.Pairs = None,
) -> None:
    """Train a new federation, or go on with an existing one."""
    given = gather(
        config,
        pairs or [],
        dataset=dataset,
        clients=clients,
        rounds=rounds,
        seed=seed,
        strategy=strategy,
    )
    with progress_bars() as report:
        if not exists(directory):
            Federation.create(directory, settings=given, progress=report)
            given, _ = split_off(given, "runtime.")
        (federation := Federation(directory, progress=report)).train(settings=given)
    out.print(f"{directory} is {describe_progress(state := federation.stored.state)}.")
    show_score(state)
