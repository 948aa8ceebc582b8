"""`dedupe: near` beside datatrove's MinHash, on all cores, with planted near-copies, chains and boilerplate.

tokenloom is timed from raw files and an empty cache to a store of GPT-2 tokens without the near-copies, and again with
the tokens already cached. datatrove is timed over the four stages of its example, from the same files to uncompressed
JSONL, and makes no tokens. It has its default of 14 buckets of 8 hashes, and splits words as English, so its figures
are fair only on an English corpus. Imports and compiled code are loaded before either starts.

Both get 16 MB of the corpus to plant in, and tokenloom also the whole. A planted pair is found if at most one of its
pages is kept. A removal is wrong if the page's true Jaccard with the one kept in its place is under 0.7. The last
column but one counts pages, not tokens.
"""

import json
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import cleaning
from benchmarks.cleaning import RATE, Pages
from benchmarks.planted_copies import plant
from benchmarks.shingles import jaccard, shingles
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Suite, counted
from benchmarks.workspace import Workspace

MEGABYTES = {"part": 16, "whole": math.inf}
KEYS = {"dedupe": "near"}
CLOSE, FAR = 0.9, 0.7


def write_pages(name: str, workspace: Workspace) -> None:
    texts, pairs = plant(cleaning.sample_of_pages(workspace.corpus, MEGABYTES[name]))
    pages = Pages(workspace, name)
    pages.write(texts)
    pages.answers.write_text(json.dumps(pairs))


def score(pages: Pages, kept_for: Mapping[int, int]) -> dict[str, float]:
    """`kept_for` has each removed page, with the page that was kept in its place."""
    texts = pages.read()
    assert kept_for.keys().isdisjoint(kept_for.values()), "a page was removed for one that is not kept"
    pairs = json.loads(pages.answers.read_text())
    found = [a in kept_for or b in kept_for for a, b, similarity in pairs if similarity >= CLOSE]
    similarities = [jaccard(shingles(texts[gone]), shingles(texts[kept])) for gone, kept in kept_for.items()]
    return {
        "bytes": pages.size(),
        "pairs": len(found),
        "found": 100 * sum(found) / len(found),
        "removed": len(kept_for),
        "wrong": sum(similarity < FAR for similarity in similarities),
        "lowest": min(similarities, default=1),
    }


def with_tokenloom(name: str, workspace: Workspace, *, warm: bool = False) -> Sample:
    pages = Pages(workspace, name)
    watch, store = cleaning.time_tokenloom(workspace, pages, KEYS, warm=warm)
    kept_for = {pages.at_line(file, line): pages.named_in(why) for file, line, why in store.left_out()}
    return watch.sample(len(store) + len(kept_for), **score(pages, kept_for))


def with_datatrove(workspace: Workspace) -> Sample:
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    pages = Pages(workspace, "part")
    cleaning.load_datatrove()
    run = partial(cleaning.run_datatrove, workspace)
    with Stopwatch() as watch:
        reader = JsonlReader(str(pages.folder))
        writer = JsonlWriter("kept", compression=None)
        run("signatures", [reader, minhash.MinhashDedupSignature("signatures")], pages.files)
        run("buckets", [minhash.MinhashDedupBuckets("signatures", "buckets")], minhash.MinhashConfig().num_buckets)
        run("clusters", [minhash.MinhashDedupCluster("buckets", "clusters", save_cluster_id=True)], 1)
        run("filter", [reader, minhash.MinhashDedupFilter("clusters"), writer], pages.files)
    kept = set(cleaning.kept_by_datatrove(pages, "kept"))
    cluster_of = {
        pages.number(int(path.stem), row): cluster
        for path in Path("clusters").glob("*.clusters")
        for row, cluster in np.fromfile(path, "<u4").reshape(-1, 2).tolist()
    }
    kept_of = {cluster: page for page, cluster in cluster_of.items() if page in kept}
    kept_for = {page: kept_of[cluster] for page, cluster in cluster_of.items() if page not in kept}
    return watch.sample(len(kept) + len(kept_for), **score(pages, kept_for))


def build(workspace: Workspace) -> Suite:
    write_part = partial(write_pages, "part")
    compile_kernels = partial(cleaning.load_kernels, KEYS)
    ours = Contestant("tokenloom", partial(with_tokenloom, "part"), [write_part, compile_kernels])
    warm = Contestant(
        "tokenloom, tokens cached",
        partial(with_tokenloom, "part", warm=True),
        [write_part, partial(cleaning.tokenize, "part")],
    )
    whole = Contestant(
        "tokenloom, the whole corpus", partial(with_tokenloom, "whole"), [partial(write_pages, "whole")], work="whole"
    )
    peer = Contestant("datatrove", with_datatrove, [write_part])
    found = counted("% found", "found", max, 2)
    wrong = counted(f"removed under {FAR}", "wrong", min, 0)
    pairs = counted(f"pairs at {CLOSE} or more", "pairs", max, 0)
    removed = counted("removed", "removed", max, 0)
    return Suite(
        contestants=[ours, warm, peer, whole],
        metrics=[RATE, SECONDS, PEAK_MEMORY, pairs, found, removed, wrong, counted("lowest Jaccard", "lowest", max, 2)],
        goals=[
            Goal("Speed against datatrove", ours.name, RATE, "at least", 10, [peer.name]),
            Goal(f"Near-copies at {CLOSE} or more", whole.name, found, "at least", 99),
            Goal("Wrong removals", whole.name, wrong, "at most", 0),
        ],
    )
