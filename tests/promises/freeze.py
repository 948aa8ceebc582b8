"""Freezes what this version promises. Run it from the root of the checkout.

python -m tests.promises.freeze fixture    adds the fixture of the current format versions, and never replaces one
python -m tests.promises.freeze surface    adds new public names to the pinned lists, and never removes one
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tokenloom as tl
from tokenloom import cli
from tokenloom.order import state
from tokenloom.store import checksummed_json

from . import observed, sample, surface

HERE = Path(__file__).resolve().parent


def current():
    order = tl.Recipe.model_fields["order_version"].default
    return f"store{checksummed_json.WITH_WEIGHTS}-state{state.VERSION}-order{order}"


def add_fixture(fixtures):
    target = fixtures / current()
    if target.exists():
        raise SystemExit(f"{target} exists, and a fixture never changes. Raise a format's version to add another.")
    with tempfile.TemporaryDirectory() as room, mock.patch.dict(os.environ, TOKENLOOM_CACHE=f"{room}/cache"):
        sample.write_raw(Path(room, "fixture", "raw"))
        with contextlib.chdir(Path(room, "fixture")):
            _fill()
        shutil.copytree(Path(room, "fixture"), target)
    return target


def _fill():
    documents, runs, batches = {}, {}, {}
    for name in sample.STORES:
        Path(f"{name}.yaml").write_text(json.dumps(sample.store_recipe(name)) + "\n")
        if cli.main(["prepare", f"{name}.yaml", "--out", f"stores/{name}"]):
            raise SystemExit(f"The store {name} could not be prepared.")
        splits = tl.prepare({"sources": {name: {"store": f"stores/{name}"}}})[name]
        documents[name] = {split: observed.of_store(store) for split, store in splits.items()}
    for name, run in sample.RUNS.items():
        with observed.loader(run) as loader:
            batches[name], states = [], []
            for batch in loader:
                batches[name].append(observed.of_batch(batch))
                states.append(loader.state_dict())
            runs[name] = run | {"fingerprint": loader.fingerprint, "states": [states[0], states[len(states) // 2 - 1]]}
    Path("runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    observed.save(Path("documents.json.gz"), documents)
    observed.save(Path("batches.json.gz"), batches)


def add_surface(folder):
    folder.mkdir(exist_ok=True)
    for name, lines in surface.PARTS.items():
        path = folder / f"{name}.txt"
        pinned = path.read_text().splitlines() if path.exists() else []
        path.write_text("".join(f"{line}\n" for line in sorted({*pinned, *lines()})))
    return folder


if __name__ == "__main__":
    if sys.argv[1:] not in (["fixture"], ["surface"]):
        raise SystemExit(__doc__)
    print(add_fixture(HERE / "fixtures") if sys.argv[1] == "fixture" else add_surface(HERE / "public"))
