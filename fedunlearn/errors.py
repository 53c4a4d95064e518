"""Failures that the user can act on. Each is one line, and has an exit code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class Failure(Exception):
    """The work was started and could not be finished."""

    exit_code = 1


class BadInput(Failure):
    """The command was refused before anything was changed.

    `details` are further lines for a person at the terminal. They may quote ids, so they are no
    part of the message, which Flower may store.
    """

    exit_code = 2

    def __init__(self, message: str, details: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.details = list(details)


class Damaged(Failure):
    """A file that we wrote cannot be read any more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = "damaged" if path.exists() else "missing"
        super().__init__(
            f"The file {path} is {self.state}; put it back from a backup. If it is a site's and "
            "there is none, the operator can withdraw that site, or retrain without it."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read one of our own files into an error that names it."""
    try:
        yield
    except (FileNotFoundError, EOFError, ValueError):
        raise Damaged(path) from None


def unknown(what: str, name: str, valid: Iterable[str]) -> BadInput:
    """Build the error for a name that is not one of `valid`, with the way out."""
    choices = list(valid)
    nearest = get_close_matches(name, choices, n=1, cutoff=0.0)
    if not choices:
        return BadInput(f'Unknown {what} "{name}"; there is none to choose from.')
    if len(choices) > 20:
        return BadInput(f'Unknown {what} "{name}"; the nearest valid one is "{nearest[0]}".')
    return BadInput(f'Unknown {what} "{name}"; choose from {", ".join(choices)}.')


def one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, Failure) else f"{type(error).__name__}: {text}"
