"""A batch's memory is used again once it is let go, and never while anything can still read it."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenloom.batch.buffers import Buffers

SHAPE = 3, 4, 10


def in_torch(array):
    return pytest.importorskip("torch").from_numpy(array)[:, 1:]


HOLDERS = {
    "the array": lambda array: array,
    "a view of a view": lambda array: array.T[1:].T,
    "another type": lambda array: array.view(np.uint8),
    "a memoryview": memoryview,
    "a buffer": lambda array: np.frombuffer(array, np.int64),
    "DLPack": np.from_dlpack,
    "a part of a tensor": in_torch,
}


@pytest.mark.parametrize("format", ["hf", "flat"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_any_part_of_a_batch_keeps_its_memory(corpora, holder, format):
    loader = corpora.loader({"a": corpora.stock[3] | {"layout": "windows"}}, steps=60, format=format)
    held = [(part := HOLDERS[holder](batch["labels"]), part.tolist()) for batch in loader if batch.step % 7 == 0]
    assert len(held) == 9
    assert all(part.tolist() == then for part, then in held)


def test_a_loop_goes_to_and_fro_between_two_arrays():
    planes, seen = Buffers(), []
    for _ in range(20):
        plane = planes.take(SHAPE)[1]
        seen.append(weakref.ref(plane.base))
    assert all(reference() is not None for reference in seen)
    assert len({id(reference()) for reference in seen}) == 2


def test_little_is_kept_of_what_a_caller_hoarded():
    planes = Buffers()
    hoard = [planes.take(SHAPE) for _ in range(50)]
    seen = list(map(weakref.ref, hoard))
    del hoard
    assert sum(reference() is not None for reference in seen) <= 10


def test_a_small_batch_that_is_kept_does_not_hold_a_large_one_s_memory():
    planes, rng, held = Buffers(), random.Random(0), []
    for _ in range(200):
        planes.take((4, 8, 63))
        held.append(planes.take((rng.choice([3, 4]), rng.randint(1, 8), rng.randint(1, 64)))[0])
    assert all(plane.base[0].size <= 2 * plane.size for plane in held)
    assert any(plane.base[0].size > plane.size for plane in held)


def test_batches_of_changing_shape_share_memory():
    planes, rng, shapes, owners = Buffers(), random.Random(0), set(), []
    before = planes.take(SHAPE)[0]
    for number in range(500):
        before[:] = number
        array = planes.take(shape := (rng.choice([3, 4]), rng.randint(4, 7), rng.randint(32, 63)))
        array[:] = -1
        assert array.shape == shape
        assert all(plane.flags.c_contiguous and plane.ctypes.data % 64 == 0 for plane in array)
        assert (before == number).all()
        before = array[0]
        shapes.add(shape)
        owners.append(weakref.ref(before.base))
    assert len(shapes) > 200
    assert len(set(map(id, owners))) < 50
    assert len({id(owner()) for owner in owners if owner() is not None}) <= 8


def test_threads_never_share_an_array():
    planes = Buffers()

    def alone(number):
        array = planes.take((3, 16, 2048))
        array[:] = number
        return bool((array == number).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(alone, range(1000)))


@pytest.mark.parametrize("shapes", [[(3, 0, 5), (3, 0, 9)], [(3, 2, 0), (3, 0, 2)]])
def test_empty_batches_keep_their_shapes(shapes):
    planes = Buffers()
    assert [planes.take(shape).shape for shape in shapes] == shapes
