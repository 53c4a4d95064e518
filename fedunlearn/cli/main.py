"""The entry point: it turns every failure into one line and an exit code."""

import gc
import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterable
from importlib import import_module, metadata
from typing import Annotated

import click
import typer
import typer.core

from fedunlearn.errors import BadInput, Failure, one_line

INTERRUPTED = 130

COMMANDS = {
    "demo": "demo",
    "check": "check",
    "train": "train",
    "update": "update",
    "forget": "forget",
    "retrain": "forget",
    "status": "stored",
    "export": "stored",
    "predict": "predict",
    "report": "stored",
    "verify": "stored",
    "backup": "backup",
    "restore": "backup",
    "copies": "backup",
    "central": "benchmark",
    "experiment": "benchmark",
    "deploy": "deploy",
    "client": "client",
    "isolate": "isolate",
}
"""Each command's module. It has a function of that name, or else an `app` of subcommands.
Typer's options for a command `name`, if any, are that module's `NAME_OPTIONS`."""


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    """Import only the commands that are named, which makes each start sooner."""
    vars(typer.core)["HAS_RICH"] = False  # or its plain help has a backslash before each bracket
    app = typer.Typer(
        help="Federated unlearning that people can run, and check.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name in names:
        module = import_module(f"fedunlearn.cli.{COMMANDS[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(**getattr(module, f"{name.upper()}_OPTIONS", {}))(getattr(module, name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedunlearn {metadata.version('fedunlearn')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the release.")
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> int:
    try:
        app = build_app([name for name in arguments[:1] if name in COMMANDS] or COMMANDS)
        _refuse_repeats(app, arguments)
        return int(app(arguments or ["--help"], "fedunlearn", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        return 0
    except click.UsageError as error:
        message, code = error.format_message(), BadInput.exit_code
    except BadInput as error:
        message = "\n".join([*error.details, f"{one_line(error)} Nothing was changed."])
        code = error.exit_code
    except (Failure, OSError) as error:
        message, code = one_line(error), Failure.exit_code
    except (click.Abort, KeyboardInterrupt):
        message, code = "Interrupted. Repeat the command to go on.", INTERRUPTED
    print(message, file=sys.stderr)
    return code


def _refuse_repeats(app: typer.Typer, arguments: list[str]) -> None:
    """Refuse a repeated option that takes one value: Click would keep only the last."""
    command, rest = typer.main.get_command(app), list(arguments)
    while isinstance(command, click.Group) and rest and rest[0] in command.commands:
        command = command.commands[rest.pop(0)]
    context = click.Context(command, **command.context_settings)
    _, _, given = command.make_parser(context).parse_args(rest)
    for option, count in Counter(given).items():
        takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        if takes_one and count > 1:
            raise BadInput(f"{option.opts[0]} is given {count} times, and takes one value.")


def main() -> None:
    os.umask(0o077)
    gc.set_threshold(100_000)  # at Python's 700, collecting takes much of a long ledger's reading
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    code = run(sys.argv[1:])
    gc.freeze()  # spares a last collection, which frees nothing that the exit would not
    sys.exit(code)
