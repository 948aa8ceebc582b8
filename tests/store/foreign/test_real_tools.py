"""Both directions, against the readers and writers of megatron-core and datatrove."""

import numpy as np
import pytest
from token_files import documents, flat, listed, stores

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def test_megatron_writes_what_we_read_and_reads_what_we_write(tmp_path, run, text):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset", reason="megatron-core is not installed")
    for dtype in (np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64):
        first, merged = (str(tmp_path / f"{name}-{dtype.__name__}") for name in ("first", "merged"))
        for prefix in (first, merged):
            builder = indexed.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
            for document in documents():
                builder.add_document(document, [2, len(document) - 2])
            if prefix == merged:
                builder.add_index(first)
            builder.finalize(f"{prefix}.idx")
        assert listed(stores(merged)["train"]) == documents() * 2

    expected = listed(tl.prepare(text)["web"]["train"])
    for dtype in ("uint16", "int32", "int64"):
        run("export", text, "--to", "megatron", "-o", dtype, "--dtype", dtype)
        theirs = indexed.IndexedDataset(f"{dtype}/train")
        assert [theirs[number].tolist() for number in range(len(theirs))] == expected
        assert theirs.document_indices.tolist() == list(range(len(expected) + 1))


@pytest.mark.parametrize("size", [2, 4])
def test_datatrove_writes_what_we_read_and_reads_what_we_write(tmp_path, run, text, size):
    writing = pytest.importorskip("datatrove.pipeline.tokens.tokenizer", reason="datatrove is not installed")
    from datatrove.utils.dataset import DatatroveFileDataset

    found = documents(top=50_000 * size // 2)
    keys = {"token_size": size, "tokenizer_name_or_path": "gpt2", "save_final_metadata": True}
    writer = writing.TokenizedFile(str(tmp_path / "in"), "00000_unshuffled.ds", **keys)
    for document in found:
        writer.write(document, None)
    writer.close()
    writer.copy("00000.ds", np.arange(len(found))[::-1])
    assert listed(stores(tmp_path / "in")["train"]) == found[::-1] + found

    run("export", text, "--to", "bin", "-o", "out", "--dtype", f"uint{8 * size}")
    theirs = DatatroveFileDataset(str(tmp_path / "out" / "train.bin"), seq_len=9, token_size=size)
    expected = flat(tl.prepare(text)["web"]["train"])
    assert flat(theirs[row]["input_ids"].tolist() for row in range(len(theirs))) == expected[: len(expected) // 10 * 10]
