"""A tour of tokenloom that needs no network: pydoc's topics in, batches of bytes out."""

import json
import subprocess
import sysconfig
import tempfile
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tokenloom as tl

RECIPE = """\
tokenizer: bytes
seq_len: 64
batch_size: 4
cache_dir: cache
sources:
  pydoc: {files: topics.jsonl}
"""


def write_recipe(folder: Path) -> Path:
    with (folder / "topics.jsonl").open("w", encoding="utf-8") as file:
        for text in topics.values():
            print(json.dumps({"text": text}), file=file)
    recipe = folder / "recipe.yaml"
    recipe.write_text(RECIPE, encoding="utf-8")
    return recipe


def heading(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def run_command(recipe: Path, command: str, *flags: str) -> None:
    print("$ tokenloom", command, recipe.name, *flags, flush=True)
    program = Path(sysconfig.get_path("scripts")) / "tokenloom"
    subprocess.run([program, command, recipe.name, *flags], cwd=recipe.parent, check=True)


def prepare(recipe: Path) -> None:
    cache = recipe.parent / "cache"
    before = set(cache.rglob("*.npy"))
    began = time.perf_counter()
    store = tl.prepare(recipe)["pydoc"]["train"]
    seconds = time.perf_counter() - began
    written = set(cache.rglob("*.npy")) - before
    tokens = sum(len(store[document]) for document in range(len(store)))
    print(f"{len(store)} documents and {tokens:,} tokens in {seconds:.3f} s; {len(written)} arrays written")


def serve(recipe: Path) -> None:
    with tl.Loader(recipe, tensors="numpy") as loader:
        print(f"One epoch is {len(loader):,} steps.")
        for batch in islice(loader, 3):
            first_row = bytes(batch["input_ids"][0].tolist())
            print(f"step {batch.step}: {', '.join(batch)} of shape {batch['input_ids'].shape}\n  {first_row!r}")


def resume(recipe: Path, stop: int, world_size: int) -> None:
    with tl.Loader(recipe, tensors="numpy") as loader:
        batches = iter(loader)
        for _ in range(stop):
            next(batches)
        saved = json.dumps(loader.state_dict())
        uninterrupted = next(batches)["input_ids"]
    print(f"The state after {stop} steps on one rank: {saved}")

    for rank in range(world_size):
        with tl.Loader(recipe, tensors="numpy", rank=rank, world_size=world_size) as loader:
            loader.load_state_dict(json.loads(saved))
            batch = next(iter(loader))
        np.testing.assert_array_equal(batch["input_ids"], uninterrupted[rank::world_size])
        rows = list(range(rank, len(uninterrupted), world_size))
        print(f"Rank {rank} of {world_size} goes on at step {batch.step} with rows {rows} of the uninterrupted run.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_recipe(Path(folder))
        heading("The recipe")
        print(RECIPE, end="")
        heading("Prepare it")
        prepare(recipe)
        heading("Prepare it again: a hit in the cache")
        prepare(recipe)
        heading("Serve batches")
        serve(recipe)
        heading("Stop on one rank and resume on two")
        resume(recipe, stop=100, world_size=2)
        heading("Ask what was in a batch")
        run_command(recipe, "show", "--step", "100")


if __name__ == "__main__":
    main()
