"""Rate and time left on stderr: a bar in a terminal, and a line now and then in a log."""

import datetime
import sys
import threading
import time

from tokenloom.errors import printable

_LOG_EVERY = 30.0


class Progress:
    """Shows how far one source has come. Any thread may advance it."""

    def __init__(self, name: str, total: int, in_bytes: bool) -> None:
        """Counts bytes, or else records."""
        self._name = printable(name)
        self._total = total
        self._in_bytes = in_bytes
        self._done = 0
        self._lock = threading.Lock()
        self._began = self._logged = time.monotonic()
        self._bar = None
        if sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                *(
                    [progress.DownloadColumn(), progress.TransferSpeedColumn()]
                    if in_bytes
                    else [progress.MofNCompleteColumn()]
                ),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(self._name, total=total or None)
            self._bar.start()

    def advance(self, size: int) -> None:
        if self._bar is not None:
            self._bar.advance(self._task, size)
            return
        with self._lock:
            self._done += size
            now = time.monotonic()
            if now - self._logged >= _LOG_EVERY and self._done:
                self._logged = now
                rate = self._done / (now - self._began)
                left = datetime.timedelta(seconds=round(max(0, self._total - self._done) / rate))
                scale, unit = (1e6, "MB") if self._in_bytes else (1, "records")
                done = f"{self._done / scale:,.0f} of {self._total / scale:,.0f} {unit}"
                print(f"{self._name}: {done}, {rate / scale:,.1f} {unit}/s, {left} left", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
