"""Turns a command's errors into one message on stderr and an exit status."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from tokenloom.errors import TokenloomError, TokenloomWarning, printable

# Exit statuses.
FOUND = 1  # the command worked and its answer is bad news, such as a cache miss or damage
MISTAKE = 2
INTERRUPTED = 130  # as a shell reports SIGINT
PIPE_CLOSED = 141  # as a shell reports SIGPIPE


def tell(message: str) -> None:
    """Prints a line on stderr."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def reported(command: Callable[..., int | None]) -> Callable[..., None]:
    """Wraps a command: each warning is printed once, a user's error has no traceback, and its result is the status."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        told: set[str] = set()

        def warn(message: Warning | str, *_: object, **__: object) -> None:
            if str(message) not in told:
                told.add(str(message))
                tell(f"warning: {message}")

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", TokenloomWarning)
                warnings.showwarning = warn
                status = command(**arguments) or 0
            sys.stdout.flush()
        except TokenloomError as error:
            tell(f"error: {error}")
            status = MISTAKE
        except KeyboardInterrupt:
            tell("Interrupted. Finished shards are kept.")
            status = INTERRUPTED
        except BrokenPipeError:
            _discard_output()
            tell("Stopped: the output was closed.")
            status = PIPE_CLOSED
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            tell(f"error: {where}{error.strerror or error}.")
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            status = MISTAKE
        raise typer.Exit(status)

    return run


def _discard_output() -> None:
    """Points stdout at the null device. Otherwise Python flushes it once more at exit, and prints that error."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
