"""Makes folders on file systems where a machine may not see at once what another has just made."""

import contextlib
import os
import time
from pathlib import Path

LAG_SECONDS = 3.0
"""A network file system may take this long to show what another machine has made."""


def appears(folder: Path) -> bool:
    """Waits for a folder that is said to exist, and returns whether it can be seen."""
    deadline = time.monotonic() + LAG_SECONDS
    while not os.path.isdir(folder):
        if os.path.isfile(folder) or time.monotonic() > deadline:
            return False
        time.sleep(0.02)
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)  # makes NFS look again
    return True


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """With its parents. `mkdir(exist_ok=True)` raises if another machine was first and this one cannot see it yet."""
    if os.path.isdir(folder):
        return
    if folder.parent != folder:
        make_folder(folder.parent)
    try:
        folder.mkdir(mode, exist_ok=True)
    except FileExistsError:
        if not appears(folder):
            raise
