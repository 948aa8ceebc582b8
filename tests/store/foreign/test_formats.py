import gzip
import pickle
import random
import re
import warnings

import numpy as np
import pytest
import token_files as tf
from token_files import documents, flat, listed, stores

import tokenloom as tl
from tokenloom.errors import TokenloomWarning
from tokenloom.read import InputFile
from tokenloom.store.foreign.formats import read_token_file
from tokenloom.store.foreign.scan import Separator, scan

INDEXED = [(tf.megatron, dtype) for dtype in tf.CODES] + [(tf.datatrove, "uint16"), (tf.datatrove, "uint32")]
PLAIN = [(tf.llmc, "uint16"), (tf.llmc, "uint32"), (tf.npy, "int64"), (tf.npy, "uint16")]


def opened(path, format=None, dtype=None):
    return read_token_file(InputFile(str(path), path.name, path.stat().st_size), format, dtype)


@pytest.mark.parametrize(("write", "dtype"), INDEXED)
def test_an_index_gives_the_documents_and_empty_ones_are_counted(tmp_path, small_pieces, write, dtype):
    found = documents()
    path = write(tmp_path / "a", [[], *found[:9], [], [], *found[9:], []], dtype)
    store = stores(path, {"shard_bytes": 640})["train"]
    assert listed(store) == found
    assert store.counts == {"records": 44, "empty": 4}
    assert store.origin(9) == (str(path), 13)


@pytest.mark.parametrize(("write", "dtype"), PLAIN)
def test_a_file_without_boundaries_is_one_document(tmp_path, small_pieces, write, dtype):
    assert listed(stores(write(tmp_path / "a", documents(), dtype))["train"]) == [flat(documents())]


@pytest.mark.parametrize("separator", [1, 2])
@pytest.mark.parametrize("ending", [".bin", ".npy"])
def test_a_separator_starts_or_ends_documents_as_the_file_shows(tmp_path, small_pieces, separator, ending):
    path = tf.bare(tmp_path / "a", documents(), "uint32", ending)
    assert listed(stores({"files": path, "dtype": "uint32", "separator": separator})["train"]) == documents()


def test_llmc_puts_its_separator_first_unless_told_otherwise(tmp_path):
    keys = {"files": tf.llmc(tmp_path / "a", [[5, 9, 6, 7, 9]]), "separator": 9}
    assert listed(stores(keys)["train"]) == [[5], [9, 6, 7], [9]]
    assert listed(stores(keys | {"separator_at": "end"})["train"]) == [[5, 9], [6, 7, 9]]


def test_megatron_sequences_that_no_document_ends_are_documents(tmp_path, small_pieces):
    path = tf.bare(tmp_path / "a", documents())
    (tmp_path / "a.idx").write_bytes(tf.megatron_index(list(map(len, documents())), [0], "uint16"))
    assert listed(stores(path)["train"]) == documents()


def test_megatron_offsets_pass_32_bits(tmp_path):
    longest = 2**31 - 1
    (tmp_path / "a.idx").write_bytes(tf.megatron_index([longest] * 3 + [2], [0, 3, 4], "uint16"))
    with (tmp_path / "a.bin").open("wb") as file:
        file.seek(6 * longest)
        file.write(np.array([7, 8], "<u2").tobytes())
    found = opened(tmp_path / "a.bin")
    assert flat(found.ends()) == [3 * longest, 3 * longest + 2]
    assert found.read(3 * longest, found.count).tolist() == [7, 8]


@pytest.mark.parametrize("name", ["a.b_text", "a.b_text.idx", "a.b_text.bin", "a*_text", "*", "."])
def test_megatron_is_named_by_its_prefix_or_either_file(tmp_path, name):
    (tmp_path / "in").mkdir()
    tf.megatron(tmp_path / "in" / "a.b_text.bin", documents())
    assert listed(stores(f"{tmp_path}/in/{name}")["train"]) == documents()


def test_names_in_a_folder_mark_splits_and_other_files_are_passed_over(tmp_path):
    (folder := tmp_path / "in").mkdir()
    train, val = (tf.bare(folder / name, [[number, 4]]) for number, name in enumerate(["train", "val"]))
    for name in ("meta.pkl", "prepare.py", "0f-GPTDataset-train-shuffle_index.npy"):
        (folder / name).write_text("x")
    for files in (folder, {"train": train, "val": [val]}):
        found = stores({"files": files, "format": "nanogpt"})
        assert {split: listed(store) for split, store in found.items()} == {"train": [[0, 4]], "validation": [[1, 4]]}


def test_a_map_of_splits_needs_no_files_key(tmp_path):
    files = {name: tf.llmc(tmp_path / name, [[3, len(name)]]) for name in ("train", "test")}
    assert list(stores(files)) == ["train", "test"]


@pytest.mark.parametrize("write", [tf.megatron, tf.llmc, tf.datatrove, tf.npy])
@pytest.mark.parametrize("change", [-8, -1, 8])
def test_a_file_of_the_wrong_size_is_refused_by_name(tmp_path, write, change):
    path = write(tmp_path / "part", documents())
    for file in list(tmp_path.glob("part.*")):
        data = file.read_bytes()
        file.write_bytes(data[:change] if change < 0 else data + bytes(change))
        with pytest.raises(tl.TokenloomError, match=re.escape(file.name)):
            stores(path)
        file.write_bytes(data)


def test_datatroves_metadata_exposes_a_file_cut_to_exactly_half(tmp_path):
    path = tf.datatrove(tmp_path / "a", [[3, 4], [5, 6]], "uint32")
    (tmp_path / "a.ds.metadata").write_text("gpt2|4\n4\n4T")
    path.write_bytes(path.read_bytes()[:8])
    with pytest.raises(tl.TokenloomError, match=r"a\.ds: is truncated"):
        stores(path)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (gzip.compress(bytes(100)), "compressed"),
        (b"PK\x03\x04" + bytes(60), "zip"),
        (pickle.dumps(list(range(100)), 4), "pickle"),
        ('{"text": "héllo, world"}\n'.encode() * 4, "is text"),
        (b"", "is empty"),
        (bytes(3), "no whole number"),
    ],
    ids=range(6),
)
def test_what_holds_no_ids_is_refused_by_name(tmp_path, data, says):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(tl.TokenloomError, match=rf"a\.bin: .*{says}"):
        stores({"files": tmp_path / "a.bin", "dtype": "uint16"})


@pytest.mark.parametrize("array", [np.zeros((2, 2), "u2"), np.zeros(4, "f4"), np.zeros(4, ">u2"), np.array([{}])])
def test_a_real_npy_that_is_no_row_of_ids_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(tl.TokenloomError, match=r"a\.npy: (holds|has the shape)"):
        stores({"files": tmp_path / "a.npy", "format": "olmo", "dtype": "uint16"})


@pytest.mark.parametrize(("dtype", "value"), [("int8", -1), ("int32", -100), ("int64", -1), ("int64", 2**32)])
def test_an_id_out_of_range_is_refused_with_its_place(tmp_path, dtype, value):
    with pytest.raises(tl.TokenloomError, match=rf"a\.bin: token 3 is {value} "):
        stores(tf.megatron(tmp_path / "a", [[1, 2], [3, value]], dtype))


@pytest.mark.parametrize(
    ("write", "keys", "says"),
    [
        (tf.bare, {}, "type of its ids is unknown"),
        (tf.bare, {"format": "llmc"}, "not an llm.c file"),
        (tf.bare, {"format": "megatron"}, "PREFIX.idx"),
        (tf.llmc, {"format": "nanogpt"}, "header of format llmc"),
        (tf.npy, {"dtype": "uint32"}, "are uint16, not uint32"),
        (tf.megatron, {"separator": 2}, "Remove separator"),
        (tf.llmc, {"separator": "<|endoftext|>"}, "without a tokenizer"),
        (tf.llmc, {"dtpye": "uint16"}, 'Did you mean "dtype"'),
        (tf.llmc, {"separator_at": "end"}, "needs a separator"),
        (tf.llmc, {"files": "s3://bucket/a.bin"}, "cannot be at a URL"),
    ],
)
def test_keys_that_do_not_fit_the_file_are_refused(tmp_path, write, keys, says):
    with pytest.raises(tl.TokenloomError, match=says):
        stores({"files": write(tmp_path / "a", documents())} | keys)


def test_a_megatron_file_that_lost_its_index_does_not_pass_for_bare_ids(tmp_path):
    files = [tf.megatron(tmp_path / "a", documents()), tf.bare(tmp_path / "b", documents())]
    with pytest.raises(tl.TokenloomError, match=r"b\.bin \(bin, uint16\) differs"):
        stores({"files": files, "dtype": "uint16"})


@pytest.mark.parametrize(("written", "read"), [("uint32", "uint16"), ("uint16", "uint32")])
def test_the_wrong_width_is_pointed_out(tmp_path, written, read):
    path = tf.bare(tmp_path / "a", [flat(documents(top=50_000))[:200]], written)
    with pytest.warns(TokenloomWarning, match="Check dtype"):
        stores({"files": path, "dtype": read})


@pytest.mark.parametrize("write", [tf.megatron, tf.llmc, tf.datatrove, tf.npy])
def test_any_mutation_is_refused_or_gives_documents_that_tile_the_file(tmp_path, small_pieces, write):
    chance, path = random.Random(0), write(tmp_path / "a", documents(count=8))
    originals = {file: file.read_bytes() for file in sorted(tmp_path.glob("a.*"))}
    extremes = [bytes(8), b"\xff" * 8, b"\xff" * 7 + b"\x7f", bytes(7) + b"\x80", b"\xff\xff\xff\x7f", b"\x01"]
    outcomes = set()
    for _ in range(1000):
        file = chance.choice(list(originals))
        data = bytearray(originals[file])
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(min(len(data), chance.choice([16, 128, 4096])) + 1)
            new = chance.choice([chance.randbytes(1), chance.choice(extremes)])
            data[at : at + chance.choice([len(new)] * 8 + [0, len(data)])] = new
        file.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                warnings.simplefilter("ignore", TokenloomWarning)
                found = opened(path)
                lengths = flat(part.lengths for part in scan(found, Separator(2, False), 4))
            assert sum(lengths) == found.count and min(lengths, default=1) > 0
            assert found.offset + found.count * found.itemsize == path.stat().st_size
            outcomes.add("sound")
        except tl.TokenloomError as error:
            assert str(error).startswith("a.")
            outcomes.add("refused")
        file.write_bytes(originals[file])
    assert outcomes == {"sound", "refused"}
