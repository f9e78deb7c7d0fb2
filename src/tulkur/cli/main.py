"""The entry point of the `tulkur` command: process setup, dispatch and exit codes."""

import errno
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from tulkur.cgroups import limit_native_threads
from tulkur.cli.commands import COMMANDS, DESCRIPTION
from tulkur.cli.plain_evaluate import match_plain_evaluation
from tulkur.errors import TulkurError
from tulkur.utils.files import exit_on_termination_signals

if TYPE_CHECKING:
    from cyclopts import App

HELP_FLAGS = {"--help", "-h"}
EXIT_INVALID_INPUT = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_CLOSED_PIPE = 141  # 128 + SIGPIPE


class StandardErrorHandler(logging.Handler):
    """Logs to the current `sys.stderr`, which a progress bar replaces while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print one record."""
        print(self.format(record), file=sys.stderr)


def is_closed_pipe_error(error: OSError) -> bool:
    """Return whether standard output's reader has exited. Windows reports that as EINVAL."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def build_app() -> App:
    """Return the argument parser, with every command registered for lazy import."""
    from cyclopts import App, Parameter

    app = App(name="tulkur", help=DESCRIPTION)
    app.default_parameter = Parameter(negative_iterable=(), negative_none=())
    for name, command in COMMANDS.items():
        import_path = f"tulkur.cli.{command.module}:{name.replace('-', '_')}"
        app.command(import_path, name=name, help=command.summary)
    return app


def run_command(arguments: Sequence[str]) -> None:
    """Print help, or run the command that `arguments` name. Usage errors raise `TulkurError`."""
    if evaluation := match_plain_evaluation(arguments):
        evaluation.run()
        return
    from cyclopts import CycloptsError

    app = build_app()
    if not arguments or HELP_FLAGS.intersection(takewhile("--".__ne__, arguments)):
        from tulkur.cli.help import format_command_help, format_main_help

        name = next((argument for argument in arguments if argument in COMMANDS), None)
        print(format_command_help(app, name) if name else format_main_help(), flush=True)
        return
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        from tulkur.cli.usage_errors import describe_usage_error

        raise TulkurError(describe_usage_error(error)) from None


def main() -> None:
    """Run the command line, and exit with a one-line message if the input is invalid."""
    limit_native_threads()  # before NumPy is imported
    # Otherwise pydantic reads the entry points of every installed package, looking for its plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports and corpora make many objects and few cycles, so most collections find nothing.
    gc.set_threshold(400_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    logger = logging.getLogger("tulkur")
    logger.addHandler(StandardErrorHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with exit_on_termination_signals():
            run_command(sys.argv[1:])
    except TulkurError as error:
        print(f"tulkur: {error.message}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except OSError as error:
        if is_closed_pipe_error(error):
            # As after `| head`. The final flush must not raise again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(EXIT_CLOSED_PIPE)
        print(f"tulkur: {error}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    finally:
        gc.freeze()  # skips the collection at exit
