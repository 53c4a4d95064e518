"""`fedunlearn isolate`."""

from typing import Annotated

from typer import Argument, Exit

from fedunlearn.simulation.isolation import isolated, workspace


def isolate(
    command: Annotated[list[str], Argument(help="For example: flwr run . --stream ...")],
) -> None:
    """Run flwr so that it calls no outside host, leaves no process, and fails if its run does."""
    with workspace() as folder, isolated(command, folder) as flower:
        code = flower.wait()
    raise Exit(code)
