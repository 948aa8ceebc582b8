"""Lets a state resume on the same documents where their fingerprint now has the other definition.

That happens only to a large split, whose store or state was written before fingerprints were summed.
"""

from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.order import state as states
from tokenloom.sources.open_run import OpenRun
from tokenloom.store.files import StoreFiles
from tokenloom.store.fingerprint import is_large, is_summed, recorded
from tokenloom.store.refingerprint import fingerprint_of, layered_fingerprint
from tokenloom.store.repeated_index import RepeatedIndex


def facts_for(run: OpenRun, state: object) -> dict[str, dict[str, Any]]:
    """The run's facts, with each source's data by the definition that the state has used."""
    facts = dict(run.facts)
    for source in run.sources:
        if source.files is not None:
            repeated = source.index if isinstance(source.index, RepeatedIndex) else None
            data = as_in_state(run, state, source.name, repeated.files if repeated else source.files, repeated)
            facts[source.name] = facts[source.name] | {"data": data}
    return facts


def as_in_state(
    run: OpenRun, state: object, name: str, files: StoreFiles, repeated: RepeatedIndex | None = None
) -> str:
    """What the state has for this source, if it was saved on these documents. The cache keeps what is computed."""
    info = files.manifest.splits[run.split]
    saved = states.data_of(state, name)
    if not isinstance(saved, str) or not is_large(info.documents) or is_summed(saved) == is_summed(info.fingerprint):
        return recorded(info.fingerprint)
    summed = is_summed(saved)

    def build(allocate: object) -> dict[str, Array]:
        extents = files.extents(run.split)
        if repeated is None:
            found = fingerprint_of([(files, extents)], summed)
        else:
            found = layered_fingerprint(files, extents, repeated.layers, summed)
        return {"fingerprint": np.frombuffer(bytes.fromhex(found), np.uint8)}

    owner = (run.files.get(name) or files).whole.manifest.splits[run.split].fingerprint
    index = run.cache.shared_index(owner, ["other definition", info.fingerprint], build)
    return recorded(index["fingerprint"][:].tobytes().hex())
