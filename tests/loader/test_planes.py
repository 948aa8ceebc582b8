"""A batch's memory is used again once it is let go, and never while anything can still read it."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenloom.batch.planes import Planes

SHAPE = 3, 4, 10


def in_torch(array):
    return pytest.importorskip("torch").from_numpy(array)[1:]


HOLDERS = {
    "the array": lambda array: array,
    "a view of a view": lambda array: array.T[2:].T,
    "another type": lambda array: array.view(np.uint8),
    "a memoryview": memoryview,
    "a buffer": lambda array: np.frombuffer(array, np.int64),
    "DLPack": np.from_dlpack,
    "a part of a tensor": in_torch,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_any_part_of_a_batch_keeps_its_memory(corpora, holder):
    loader = corpora.loader({"a": {"synthetic": 100_000}}, steps=60, tokenizer=None)
    held = [(part := HOLDERS[holder](batch["targets"]), part.tolist()) for batch in loader if batch.step % 7 == 0]
    assert len(held) == 9
    assert all(part.tolist() == then for part, then in held)


def test_a_loop_goes_to_and_fro_between_two_arrays():
    planes, seen = Planes(), []
    for _ in range(20):
        plane = planes.take(SHAPE)[1]
        seen.append(weakref.ref(plane.base))
    assert all(reference() is not None for reference in seen)
    assert len({id(reference()) for reference in seen}) == 2


def test_little_is_kept_of_what_a_caller_hoarded():
    planes = Planes()
    hoard = [planes.take(SHAPE) for _ in range(50)]
    seen = list(map(weakref.ref, hoard))
    del hoard
    assert sum(reference() is not None for reference in seen) == 10
    assert planes.take((4, 1, 7)).shape == (4, 1, 7)
    assert not any(reference() is not None for reference in seen)


def test_threads_never_share_an_array():
    planes = Planes()

    def alone(number):
        array = planes.take((3, 16, 2048))
        array[:] = number
        return bool((array == number).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(alone, range(1000)))
