"""The entry point: it turns every failure into one line and an exit code."""

import os
import signal
import sys

import click
import typer

from fedunlearn.cli import (
    backup,
    central,
    client,
    demo,
    deploy,
    experiment,
    export,
    forget,
    isolate,
    report,
    status,
    train,
    verify,
)
from fedunlearn.errors import BadInput, Failure, one_line

INTERRUPTED = 130

app = typer.Typer(
    help="Federated unlearning that people can run, and check.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(train.train)
app.command(epilog=forget.METHOD_HELP)(forget.forget)
app.command()(forget.retrain)
app.command()(status.status)
app.command()(export.export)
app.command()(report.report)
app.command()(verify.verify)
app.command()(backup.backup)
app.command()(backup.restore)
app.command()(backup.copies)
app.command()(central.central)
app.command()(experiment.experiment)
app.add_typer(deploy.app, name="deploy")
app.add_typer(client.app, name="client")
app.command(context_settings={"allow_interspersed_args": False})(isolate.isolate)


def run(arguments: list[str]) -> int:
    try:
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


def main() -> None:
    os.umask(0o077)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    sys.exit(run(sys.argv[1:]))
