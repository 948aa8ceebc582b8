"""Keeps the loader's states beside Megatron's checkpoints, since Megatron restores none of an external loader."""

import json
import re
from pathlib import Path
from typing import Any

from tokenloom.adapters.served import Served
from tokenloom.errors import TokenloomError, printable
from tokenloom.loader import Loader

_FOLDER = "tokenloom"
_NAME = re.compile(r"iter_(\d+)\.json")


def resume(args: Any, loader: Loader) -> None:
    """Moves the loader to `args.iteration`. Raises if the steps before its last saved state have changed."""
    if not args.iteration:
        return
    folder = Path(args.load or args.save or "") / _FOLDER
    names = (_NAME.fullmatch(path.name) for path in folder.glob("iter_*.json"))
    saved = max((int(name[1]) for name in names if name and int(name[1]) <= args.iteration), default=None)
    if saved is None:
        raise TokenloomError(
            printable(
                f"{folder} has no state of the loader for iteration {args.iteration:,}. If the checkpoint was moved, "
                "bring that folder along. If it was trained on other data, start from its weights with --finetune."
            )
        )
    path = _path(folder, saved)
    try:
        state = json.loads(path.read_bytes())
    except ValueError:
        raise TokenloomError(printable(f"{path} is damaged. Remove it, to go on from the state before.")) from None
    loader.load_state_dict(state)
    loader.seek(min(Served.of(loader).after(args.iteration - saved), loader.cursor.end))


def _path(folder: Path, iteration: int) -> Path:
    return folder / f"iter_{iteration:07d}.json"


class StateWriter:
    """Writes a state after each step, because a signal or a time limit can make Megatron save after any.

    It keeps the first, the last two, and those of the iterations at which Megatron saves as a rule.
    """

    def __init__(self, args: Any, state: dict[str, Any]) -> None:
        self._folder = Path(args.save) / _FOLDER
        self._intervals = [args.save_interval, getattr(args, "non_persistent_save_interval", None)]
        self._first = args.iteration
        self._iteration = args.iteration
        self._folder.mkdir(parents=True, exist_ok=True)
        self._write(state)

    def step_ended(self, state: dict[str, Any]) -> None:
        self._iteration += 1
        self._write(state)
        old = self._iteration - 2
        if old > self._first and not any(interval and old % interval == 0 for interval in self._intervals):
            _path(self._folder, old).unlink(missing_ok=True)

    def _write(self, state: dict[str, Any]) -> None:
        # Other ranks may be reading the first of them.
        path = _path(self._folder, self._iteration)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(state), encoding="utf-8")
        partial.replace(path)
