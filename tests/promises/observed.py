"""What a user can see of a store and of a batch, as JSON values."""

import gzip
import json

import numpy as np

import tokenloom as tl


def loader(run, **arguments):
    """Paths in the run's recipe are relative to the working folder."""
    given = {name: run[name] for name in ("split", "format") if name in run}
    return tl.Loader(run["recipe"], tensors="numpy", **given, **arguments)


def of_batch(batch):
    arrays = {key: [np.asarray(value).dtype.name, np.asarray(value).tolist()] for key, value in batch.items()}
    facts = {name: getattr(batch, name) for name in ("step", "epoch", "num_targets", "sources")}
    return facts | {"arrays": arrays}


def of_store(store):
    documents = [ids.tolist() for ids in store]
    origins = [list(store.origin(number)) for number in range(len(store))]
    return {"fingerprint": store.fingerprint, "documents": documents, "origins": origins}


def save(path, value):
    path.write_bytes(gzip.compress(json.dumps(value, separators=(",", ":")).encode(), mtime=0))


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))
