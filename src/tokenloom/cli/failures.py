"""How a command ends badly: one message on stderr and an exit status."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from tokenloom.errors import TokenloomError, TokenloomWarning, printable

# 1 is an answer (a miss, or damage), so that a script can tell it from a mistake. The last two are the shell's.
FOUND, MISTAKE, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def tell(message: str) -> None:
    """A line on stderr."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def reported(command: Callable[..., int | None]) -> Callable[..., None]:
    """The command, with plain warnings and no traceback for what a user can cause. What it returns is the status."""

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
            tell(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}.")
            try:
                sys.stdout.flush()
            except OSError:
                _discard_output()
            status = MISTAKE
        raise typer.Exit(status)

    return run


def _discard_output() -> None:
    """Otherwise Python tries once more to flush it, at exit, and prints that error."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
