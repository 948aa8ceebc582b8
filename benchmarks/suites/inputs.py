"""Preparing other inputs than plain JSONL with GPT-2: all cores, a cold cache, imports aside.

Each case stands beside its engine alone, already loaded, on texts in memory. MB/s counts the corpus as plain JSONL,
whatever its form. CSV has a row for each document. The 5,000 files each join some consecutive documents, and the text
that is read by line joins them all. These three stand beside the corpus as JSONL.

Short documents are the corpus cut every 200 characters. The SentencePiece-style BPE has 32,000
entries and Llama 2's steps, and is trained on a slice of the corpus; `tokenizers` runs it on that slice.
"""

import csv
import importlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.corpus import read_texts, write_texts
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import PEAK_MEMORY, SECONDS, Contestant, Goal, Metric, Suite
from benchmarks.suites.prepare import LAZY_IMPORTS, chunks_of_texts, compile_kernels, with_engine_alone
from benchmarks.workspace import Workspace

PARQUET, ZSTD, SHORT, SLICE, PIECES = "corpus.parquet", "corpus.jsonl.zst", "short.jsonl", "slice.jsonl", "pieces.json"
CSV, FOLDER, LINES = "corpus.csv", "files", "corpus.txt"
FILES = 5000
SHORT_CHARACTERS = 200
SLICE_BYTES = 8_000_000
VOCABULARY = 32_000


def write_parquet(workspace: Workspace) -> None:
    """Snappy, in row groups of 1,000 documents, as the Hugging Face hub has them."""
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema({"text": pyarrow.string()})
    with pyarrow.parquet.ParquetWriter(workspace.shared / PARQUET, schema) as writer:
        for chunk in chunks_of_texts(workspace.corpus):
            writer.write_table(pyarrow.table({"text": chunk}, schema))


def write_zstd(workspace: Workspace) -> None:
    import zstandard

    with workspace.corpus.open("rb") as plain, (workspace.shared / ZSTD).open("wb") as packed:
        zstandard.ZstdCompressor(threads=workspace.cores).copy_stream(plain, packed)


def write_csv(workspace: Workspace) -> None:
    with (workspace.shared / CSV).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(read_texts(workspace.corpus)))


def write_files(workspace: Workspace) -> None:
    texts = list(read_texts(workspace.corpus))
    (workspace.shared / FOLDER).mkdir()
    for number in range(FILES):
        if own := texts[number * len(texts) // FILES : (number + 1) * len(texts) // FILES]:
            (workspace.shared / FOLDER / f"{number:04}.txt").write_bytes("\n".join(own).encode())


def write_lines(workspace: Workspace) -> None:
    with (workspace.shared / LINES).open("wb") as file:
        file.writelines(f"{text}\n".encode() for text in read_texts(workspace.corpus))


def short_texts(corpus: Path) -> Iterator[str]:
    for text in read_texts(corpus):
        parts = (text[start : start + SHORT_CHARACTERS] for start in range(0, len(text), SHORT_CHARACTERS))
        yield from filter(str.strip, parts)


def write_short(workspace: Workspace) -> None:
    write_texts(workspace.shared / SHORT, short_texts(workspace.corpus))


def train_pieces(workspace: Workspace) -> None:
    """As in Llama 2, no token spans words, lines or digits, and runs of spaces have tokens."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

    step = max(1, workspace.corpus.stat().st_size // SLICE_BYTES)
    path = write_texts(workspace.shared / SLICE, islice(read_texts(workspace.corpus), 0, None, step))
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    words = r"▁?[\p{L}\p{M}]{1,16}|▁?[^▁\s\p{L}\p{M}\p{N}]{1,16}|▁{1,16}(?![^▁\s])|[\s\S]"
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(words), "isolated")
    controls = ["<unk>", "<s>", "</s>"]
    reserved = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=reserved, limit_alphabet=3000, show_progress=False
    )
    tokenizer.train_from_iterator(read_texts(path), trainer)
    file = json.loads(tokenizer.to_str())
    file |= {"pre_tokenizer": None, "added_tokens": file["added_tokens"][: len(controls)]}
    (workspace.shared / PIECES).write_text(json.dumps(file))


def compile_piece_kernels(workspace: Workspace) -> None:
    with_pieces_alone(workspace, SLICE)


def input_file(workspace: Workspace, name: str | None) -> Path:
    return workspace.shared / name if name else workspace.corpus


def with_tokenloom(workspace: Workspace, name: str | None, pieces: bool = False) -> Sample:
    from tokenloom import prepare

    extra = {PARQUET: ["pyarrow.parquet"]}.get(name, [])
    for module in (*LAZY_IMPORTS, *extra):
        importlib.import_module(module)
    recipe = replace(workspace, corpus=input_file(workspace, name)).recipe(cache_dir=str(Path("cache").resolve()))
    if name == LINES:
        recipe["sources"]["corpus"]["document"] = "line"
    if pieces:
        recipe["tokenizer"] = str(workspace.shared / PIECES)
    with Stopwatch() as watch:
        store = prepare(recipe)["corpus"]["train"]
    return watch.sample(store.num_tokens)


def with_fastokens_alone(workspace: Workspace, name: str | None) -> Sample:
    return with_engine_alone(replace(workspace, corpus=input_file(workspace, name)))


def with_pieces_alone(workspace: Workspace, name: str | None) -> Sample:
    """A thread per core, since one call uses one. It includes the sampled comparison with `tokenizers`."""
    from tokenloom.tokenizer import define, fast, load

    tokenizer = load(define(PIECES, workspace.shared))
    tokenizer.encode(" " * fast.WORTH_BUILDING)
    texts = list(read_texts(input_file(workspace, name)))
    calls = 16 * workspace.cores
    with ThreadPoolExecutor(workspace.cores) as pool, Stopwatch() as watch:
        tokens = sum(pool.map(lambda call: len(tokenizer.encode_batch(texts[call::calls])[0]), range(calls)))
    if tokenizer.engine_note:
        raise RuntimeError(f"The fast engine did not run: {tokenizer.engine_note}")
    return watch.sample(tokens + len(texts), bytes=input_file(workspace, name).stat().st_size)


def with_tokenizers(workspace: Workspace) -> Sample:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(workspace.shared / PIECES))
    tokenizer.encode_special_tokens = True
    texts = list(read_texts(workspace.shared / SLICE))
    with Stopwatch() as watch:
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return watch.sample(sum(map(len, encodings)) + len(texts), bytes=(workspace.shared / SLICE).stat().st_size)


def build(workspace: Workspace) -> Suite:
    pieces = [train_pieces, compile_piece_kernels]
    parquet = Contestant("Parquet", partial(with_tokenloom, name=PARQUET), [compile_kernels, write_parquet])
    zstd = Contestant("zstd JSONL", partial(with_tokenloom, name=ZSTD), [compile_kernels, write_zstd])
    alone = Contestant("fastokens alone", partial(with_fastokens_alone, name=None))
    short = Contestant("short documents", partial(with_tokenloom, name=SHORT), [compile_kernels, write_short], "short")
    short_alone = Contestant(
        "short documents, fastokens alone", partial(with_fastokens_alone, name=SHORT), [write_short], "short"
    )
    bpe = Contestant(
        "SentencePiece-style BPE", partial(with_tokenloom, name=None, pieces=True), [compile_kernels, *pieces], "pieces"
    )
    bpe_alone = Contestant(f"{bpe.name}, engine alone", partial(with_pieces_alone, name=None), pieces, "pieces")
    on_slice = Contestant(f"{bpe.name}, engine alone, slice", partial(with_pieces_alone, name=SLICE), pieces, "slice")
    reference = Contestant(f"{bpe.name}, tokenizers, slice", with_tokenizers, [train_pieces], "slice")
    jsonl = Contestant("JSONL", partial(with_tokenloom, name=None), [compile_kernels])
    # Each has other tokens than JSONL: CSV loses the CR of a CRLF in a value, and the others have other documents.
    forms = [
        Contestant("CSV", partial(with_tokenloom, name=CSV), [compile_kernels, write_csv], "table"),
        Contestant(f"{FILES:,} files", partial(with_tokenloom, name=FOLDER), [compile_kernels, write_files], "files"),
        Contestant("text by line", partial(with_tokenloom, name=LINES), [compile_kernels, write_lines], "lines"),
    ]
    size = workspace.corpus.stat().st_size
    rate = Metric("MB/s", lambda _, sample: sample.figures.get("bytes", size) / 1e6 / sample.seconds, max, digits=1)
    return Suite(
        contestants=[parquet, zstd, alone, jsonl, *forms, short, short_alone, bpe, bpe_alone, on_slice, reference],
        metrics=[rate, SECONDS, PEAK_MEMORY],
        goals=[
            *(
                Goal(f"Speed against the engine alone: {ours.name}", ours.name, rate, "at least", 1, [engine.name])
                for ours, engine in ((parquet, alone), (zstd, alone), (bpe, bpe_alone))
            ),
            Goal(
                f"Speed against the engine alone: {short.name}", short.name, rate, "at least", 0.6, [short_alone.name]
            ),
            *(
                Goal(f"Time over JSONL's: {form.name}", form.name, SECONDS, "at most", 1.5, [jsonl.name])
                for form in forms
            ),
            *(Goal(f"Memory: {each.name}", each.name, PEAK_MEMORY, "at most", 800) for each in (*forms, short)),
            Goal(
                f"The engine for {bpe.name} against tokenizers", on_slice.name, rate, "at least", 10, [reference.name]
            ),
        ],
    )
