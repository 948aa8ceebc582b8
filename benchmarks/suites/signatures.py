"""MinHash signatures of 128 slots beside rensa's, on one core, from hashes in memory.

tokenloom starts from the hashes of words, so its time includes making the shingles. rensa gets the distinct shingles
ready-made, as one flat buffer of hashes, which is its fastest input. It makes full-set R-MinHash signatures: its `rho`
sketch samples positions, and is no estimate of the Jaccard. The documents are the corpus with planted near-copies, and
the same words cut into documents of 50. The error is the root mean square, over the planted pairs, of the share of
equal slots less the true Jaccard; short documents have no such pairs.
The last column but one counts shingles, not tokens.
"""

import os
from functools import partial

import numpy as np

from benchmarks.corpus import read_texts
from benchmarks.planted_copies import plant
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import SECONDS, Contestant, Goal, Metric, Suite, counted
from benchmarks.workspace import Workspace

SLOTS = 128
SHORT_WORDS = 50
PAGES, SHORT = "pages", f"{SHORT_WORDS} words"


def write_hashes(workspace: Workspace) -> None:
    from tokenloom.select.copies.minhash import shingle_sets
    from tokenloom.words import join_digits, words_of_texts

    texts, pairs = plant(list(read_texts(workspace.corpus)))
    words = join_digits(words_of_texts(texts))
    for name, edges in {PAGES: words.edges, SHORT: np.arange(0, len(words.hashes), SHORT_WORDS)}.items():
        shingles, offsets = shingle_sets(words.hashes, edges)
        arrays = {"words": words.hashes, "edges": edges, "shingles": shingles, "offsets": offsets.astype(np.uint64)}
        np.savez(workspace.shared / f"{name}.npz", pairs=pairs, **arrays)


def read_hashes(workspace: Workspace, name: str) -> dict[str, np.ndarray]:
    with np.load(workspace.shared / f"{name}.npz") as arrays:
        return dict(arrays)


def error(signatures: np.ndarray, pairs: np.ndarray) -> float:
    first, second = pairs[:, :2].astype(np.int64).T
    estimates = (signatures[first] == signatures[second]).mean(axis=1)
    return float(np.sqrt(np.mean((estimates - pairs[:, 2]) ** 2)))


def with_tokenloom(name: str, workspace: Workspace) -> Sample:
    from tokenloom.select.copies import minhash

    assert minhash.SLOTS == SLOTS
    given = read_hashes(workspace, name)
    minhash.signatures(given["words"], given["edges"][:9])
    with Stopwatch() as watch:
        signatures = minhash.signatures(given["words"], given["edges"])
    return watch.sample(len(given["shingles"]), error=error(signatures, given["pairs"]) if name == PAGES else np.nan)


def with_rensa(name: str, workspace: Workspace) -> Sample:
    os.environ["RAYON_NUM_THREADS"] = "1"
    from rensa import RMinHash

    given = read_hashes(workspace, name)
    with Stopwatch() as watch:
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(given["shingles"], given["offsets"], SLOTS, 42)
    found = error(np.array(matrix.to_rows()), given["pairs"]) if name == PAGES else np.nan
    return watch.sample(len(given["shingles"]), error=found)


def build(workspace: Workspace) -> Suite:
    rate = Metric("M shingles/s", lambda _, sample: sample.tokens / sample.seconds / 1e6, max)
    contestants, goals = [], []
    for name in (PAGES, SHORT):
        ours = Contestant(f"tokenloom, {name}", partial(with_tokenloom, name), [write_hashes], work=name)
        peer = Contestant(f"rensa, {name}", partial(with_rensa, name), [write_hashes], work=name)
        contestants += [ours, peer]
        goals.append(Goal(f"Speed against rensa, {name}", ours.name, rate, "at least", 1, [peer.name]))
    metrics = [rate, SECONDS, counted("error", "error", min, 3)]
    return Suite(contestants=contestants, metrics=metrics, goals=goals, one_core=True)
