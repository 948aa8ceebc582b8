import pickle

import numpy as np
import pytest

from tokenloom.errors import TokenloomError
from tokenloom.read import memory_chunks, memory_digest


def parsed(records, **options):
    parts = [pickle.loads(pickle.dumps(chunk)).parse() for chunk in memory_chunks(records, **options)]
    return [(line, value) for part in parts for line, value in zip(part.lines, part.values, strict=True)]


@pytest.mark.parametrize("size", [1, 100, 1 << 20])
@pytest.mark.parametrize(
    "shape",
    [list, tuple, lambda texts: [{"text": text} for text in texts], lambda texts: {"text": np.array(texts)}],
    ids=["list", "tuple", "dicts", "columns"],
)
def test_every_shape_gives_numbered_records(size, shape):
    texts = [f"text {n}" for n in range(300)]
    assert parsed(shape(texts), size=size) == [(n, {"text": text}) for n, text in enumerate(texts, 1)]


def test_a_record_of_another_type_is_a_problem():
    (chunk,) = memory_chunks(["a", None, "b\ud800"])
    records = chunk.parse()
    assert (records.values, records.lines) == ([{"text": "a"}, {"text": "b\ufffd"}], [1, 3])
    assert [line for line, _ in records.problems] == [2]


def test_the_digest_follows_the_content():
    def variants():
        long = np.zeros(5000)
        edited = long.copy()
        edited[2500] = 1
        values = ["1", 1, 1.5, True, None, [1], 1 << 70, 1 << 71, np.float32(2), np.str_("x"), long, edited]
        values += [long.reshape(2, -1), long.view(np.int64), np.array(["a", 1], object), 1j, 2j]
        return [memory_digest([{"x": value}]) for value in values] + [
            memory_digest(["ab", "c"]),
            memory_digest(["a", "bc"]),
        ]

    assert variants() == variants()
    assert len(set(variants())) == len(variants())


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ("text", "type str"),
        (iter(["a"]), "save a stream"),
        ({"text": "a"}, 'column "text"'),
        ({"a": [1], "b": []}, "differ in length"),
        ([{"f": lambda: 0}], "record 1 cannot be hashed"),
    ],
)
def test_what_cannot_be_read_is_named(records, message):
    with pytest.raises(TokenloomError, match=message):
        memory_digest(records)


def test_a_dataset_is_read_as_it_is_selected_and_transformed():
    datasets = pytest.importorskip("datasets")
    rows = [{"text": str(n), "meta": {"ab"[n % 2]: n}} for n in range(300)]
    dataset = datasets.Dataset.from_list(rows)
    chosen = dataset.shuffle(seed=0).select(range(280))
    assert [value for _, value in parsed(chosen.with_format("numpy"))] == [rows[int(text)] for text in chosen["text"]]
    assert parsed(dataset, wanted=frozenset({"TEXT"}))[0] == (1, {"text": "0"})
    marked = dataset.with_transform(lambda batch: {"text": [text + "!" for text in batch["text"]]})
    assert parsed(marked)[0] == (1, {"text": "0!"})
    assert memory_digest(dataset) == memory_digest(rows) != memory_digest(dataset.shuffle(seed=0))
    with pytest.raises(TokenloomError, match="one split"):
        memory_digest(datasets.DatasetDict(train=dataset))
