"""`tokenloom cache` and the files that no lease names: downloads and scans."""

import json
import os
import time

import pytest

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo
from tokenloom.cache.lease import Lease
from tokenloom.cli import main

HOUR = 3600


@pytest.fixture
def place(tmp_path):
    return Cache(tmp_path / "machine")


def command(place, capsys, *flags):
    capsys.readouterr()
    assert main(["cache", "--cache-dir", str(place.root), *flags]) == 0
    return capsys.readouterr().out


def use(place, name):
    """Uses a download and a scan, as a job does."""
    place.downloads.file(name * 32, lambda: [b"data"])
    assert FileMemo(place).by_content(name, "limit", lambda: name) == name


def files(place):
    return {path for area in ("downloads", "scans") for path in (place.root / area).iterdir()}


def age(paths, hours):
    for path in paths:
        os.utime(path, (time.time() - hours * HOUR,) * 2)


def test_downloads_and_scans_are_listed_and_pruned_and_a_strangers_file_stays(place, capsys):
    use(place, "a")
    size = sum(path.stat().st_size for path in files(place))
    (place.root / "scans/notes.json").write_text("mine")
    assert "1 download, 1 scan" in command(place, capsys)
    assert json.loads(command(place, capsys, "--json"))["bytes"] == size
    command(place, capsys, "--prune", "--dry-run")
    assert len(files(place)) == 3
    assert "1 download, 1 scan" in command(place, capsys, "--prune")
    assert files(place) == {place.root / "scans/notes.json"}


def test_what_a_running_job_has_used_stays_however_long_ago_that_was(place, capsys, monkeypatch):
    use(place, "a")
    of_others = files(place)
    use(place, "b")
    age(files(place), 5)
    lease = Lease(place)
    lease.add(["c" * 32])
    use(place, "b")
    used = files(place) - of_others
    later = time.time() + 10 * HOUR
    monkeypatch.setattr(time, "time", lambda: later)
    command(place, capsys, "--prune")
    assert files(place) == used
    del lease
    command(place, capsys, "--prune")
    assert not files(place)
