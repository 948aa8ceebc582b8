"""Token files that are written to while they are open give their first tokens or an error, and never other tokens."""

import os
import pickle
import shutil
import uuid

import pytest
import token_files as tf
from counting import plain

import tokenloom as tl
from tokenloom.batch import fill
from tokenloom.store import rewrite
from tokenloom.store.foreign import documents


def write(path, data, mode="r+b"):
    """Also waits until the file's clock shows it, however slowly that ticks."""
    before = path.stat()
    with path.open(mode) as file:
        file.write(data)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path)


def edit(path):
    write(path, b"\x63\x00" * (path.stat().st_size // 2))


def edit_and_restore_the_mtime(path):
    before = path.stat()
    edit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    write(path, b"", "wb")


def edit_and_rename_a_backup_over_it(path):
    backup = shutil.copy2(path, path.with_name("backup"))
    edit(path)
    os.replace(backup, path)


@pytest.fixture(params=[1, 5], ids=["one file", "many files"])
def files(request, tmp_path):
    return [tf.megatron(tmp_path / f"part{seed}", tf.documents(seed, 8)) for seed in range(request.param)]


def open_loader(files, **keys):
    keys = {"seq_len": 16, "batch_size": 2, "shard_bytes": 256, "sources": {"data": {"tokens": files}}} | keys
    return tl.Loader(keys, tensors="numpy")


def all_steps(loader):
    return [plain(loader[step]) for step in range(len(loader))]


@pytest.mark.parametrize("change", [edit, edit_and_restore_the_mtime, cut_short, edit_and_rename_a_backup_over_it])
def test_each_step_is_as_it_was_or_is_refused(files, change):
    loader = open_loader(files)
    expected, refused = all_steps(loader), 0
    change(files[-1])
    for step, batch in enumerate(expected):
        try:
            assert plain(loader[step]) == batch
        except tl.TokenloomError as error:
            assert f"{files[-1].name}: has changed since it was opened" in str(error)
            refused += 1
    assert refused and (refused < len(expected) or len(files) == 1)


def test_files_beside_a_remote_source_are_watched(files, text):
    sources = text["sources"] | {"data": {"tokens": files}}
    loader = open_loader(files, tokenizer="bytes", sources=sources, cache_dir=f"memory://{uuid.uuid4().hex}")
    assert all_steps(loader) == all_steps(open_loader(files, tokenizer="bytes", sources=sources))
    edit(files[-1])
    with pytest.raises(tl.TokenloomError, match="has changed since"):
        all_steps(loader)


def test_a_file_that_keeps_its_content_stops_nothing(files):
    loader = open_loader(files)
    expected = all_steps(loader)
    write(files[-1], files[-1].read_bytes(), "wb")
    files[0].chmod(0o444)
    assert all_steps(loader) == expected
    pickled = pickle.dumps(loader)
    os.replace(shutil.copy(files[-1], files[-1].with_name("copy")), files[-1])
    assert all_steps(pickle.loads(pickled)) == expected


def test_a_batch_is_read_again_if_its_file_was_other_only_meanwhile(tmp_path, monkeypatch):
    path = tf.megatron(tmp_path / "a", tf.documents())
    loader, data, usual = open_loader([path]), path.read_bytes(), fill.fill
    expected = plain(loader[0])

    def disturbed(*arguments):
        monkeypatch.setattr(fill, "fill", usual)
        edit(path)
        fault = usual(*arguments)
        write(path, data)
        return fault

    monkeypatch.setattr(fill, "fill", disturbed)
    assert plain(loader[0]) == expected and fill.fill is usual


def exported(store):
    return list(documents.tokens(store._index, "int32"))


@pytest.mark.parametrize("read", [lambda store: store[0], list, exported])
def test_a_store_that_has_been_read_and_its_export_are_refused_too(tmp_path, read):
    store = tf.stores(path := tf.megatron(tmp_path / "a", tf.documents()))["train"]
    read(store)
    edit(path)
    with pytest.raises(tl.TokenloomError, match="has changed since"):
        read(store)


def test_a_copy_is_never_made_of_a_changing_file_and_outlasts_a_later_change(tmp_path, run, monkeypatch):
    path, pieces = tf.megatron(tmp_path / "a", tf.documents()), rewrite._pieces
    with monkeypatch.context() as patch:
        patch.setattr(rewrite, "_pieces", lambda *arguments: edit(path) or pieces(*arguments))
        assert "has changed since" in run("prepare", "a.bin", "--out", "out").err
    assert run("prepare", "a.bin", "--out", "out").status == 0
    loader = open_loader([], sources={"data": {"store": "out"}})
    expected = all_steps(open_loader([path]))
    cut_short(path)
    assert all_steps(loader) == expected
