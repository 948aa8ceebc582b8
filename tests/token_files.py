"""Writes other tools' token files the slow and obvious way."""

import itertools
import struct
from pathlib import Path

import numpy as np

import tokenloom as tl

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def documents(seed=0, count=40, top=100):
    """Each starts with 1 and ends with 2, which occur nowhere else."""
    random = np.random.default_rng(seed)
    return [[1, *random.integers(3, top, random.integers(1, 30)).tolist(), 2] for _ in range(count)]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def megatron_index(lengths, bounds, dtype):
    offsets = np.cumsum([0, *lengths])[:-1] * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    return head + b"".join(np.array(a, t).tobytes() for a, t in ((lengths, "<i4"), (offsets, "<i8"), (bounds, "<i8")))


def megatron(path: Path, found, dtype="uint16", sequence=7):
    parts = [[document[at : at + sequence] for at in range(0, len(document), sequence)] for document in found]
    index = megatron_index(list(map(len, flat(parts))), np.cumsum([0, *map(len, parts)]), dtype)
    path.with_suffix(".idx").write_bytes(index)
    return bare(path, found, dtype)


def llmc(path: Path, found, dtype="uint16"):
    head = np.zeros(256, "<i4")
    head[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(flat(found))
    path.with_suffix(".bin").write_bytes(head.tobytes() + np.array(flat(found), dtype).tobytes())
    return path.with_suffix(".bin")


def bare(path: Path, found, dtype="uint16", ending=".bin"):
    np.array(flat(found), dtype).tofile(path.with_suffix(ending))
    return path.with_suffix(ending)


def datatrove(path: Path, found, dtype="uint16"):
    np.cumsum(list(map(len, found))).astype("<u8").tofile(path.with_suffix(".ds.index"))
    return bare(path, found, dtype, ".ds")


def npy(path: Path, found, dtype="uint16"):
    np.save(path.with_suffix(".npy"), np.array(flat(found), dtype))
    return path.with_suffix(".npy")


def stores(tokens, recipe=None, **source):
    return tl.prepare({"sources": {"data": {"tokens": tokens, **source}}} | (recipe or {}))["data"]


def listed(store):
    return [document.tolist() for document in store]


def batches(recipe, **keys):
    with tl.Loader(recipe, tensors="numpy", **keys) as loader:
        return [{key: value.tolist() for key, value in batch.items()} for batch in loader]
