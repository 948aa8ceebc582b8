import shutil

import tokenloom as tl


def test_the_second_run_is_a_hit(run, web):
    first, second = (run("prepare", web, "--json").json["sources"]["web"] for _ in range(2))
    assert [(found["status"], found["shards_built"]) for found in (first, second)] == [("built", 2), ("hit", 0)]
    assert sum(split["documents"] for split in second["splits"].values()) == second["counts"]["records"] == 40
    assert "validation" in run("prepare", web).out


def test_check_does_no_work_and_says_what_changed(run, web, write, cache):
    assert run("prepare", web, "--check").status == 1
    assert not (cache / "shards").exists()
    run("prepare", web)
    assert run("prepare", web, "--check").status == 0
    write("b.jsonl", ["other"])
    found = run("prepare", web, "--check")
    assert found.status == 1 and "edited: b.jsonl" in found.out


def test_records_left_out_are_warned_of_and_listed(run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{broken\n{"text": "good"}\n{"other": 1}\n')
    arguments = "prepare", "a.jsonl", "--tokenizer", "bytes", "--on-error", "skip"
    assert run(*arguments).err.startswith("warning: ")
    listed = run(*arguments, "--left-out")
    assert "a.jsonl:2: " in listed.out and "a.jsonl:4: " in listed.out and not listed.err
    assert [one["line"] for one in run(*arguments, "--left-out", "--json").json["sources"]["data"]["left_out"]] == [
        2,
        4,
    ]


def test_a_copied_store_trains_without_raw_files_or_cache(run, web, tmp_path, cache):
    with tl.Loader(tmp_path / web, tensors="numpy") as loader:
        expected = loader[1]["input_ids"].tolist(), loader[1].segments
    assert run("prepare", web, "--out", "out").status == 0
    assert "already in out" in run("prepare", web, "--out", "out").out
    shutil.rmtree(cache)
    for path in tmp_path.glob("*.jsonl"):
        path.unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    with tl.Loader({"seq_len": 32, "batch_size": 2, "sources": {"web": {"store": moved}}}, tensors="numpy") as loader:
        assert (loader[1]["input_ids"].tolist(), loader[1].segments) == expected
        assert loader.tokenizer.decode([104, 105]) == "hi"


def test_a_copy_has_todays_file_names(run, write, tmp_path):
    run("prepare", write("old.jsonl", ["hello"]), "--tokenizer", "bytes")
    run("prepare", write("new.jsonl", ["hello"]), "--tokenizer", "bytes", "--out", "out")
    assert tl.prepare({"sources": {"a": {"store": "out"}}})["a"]["train"].origin(0) == ("new.jsonl", 1)


def test_source_names_stay_inside_the_folder_and_do_nothing_to_a_terminal(run, write, make_recipe, tmp_path):
    names = ["..", "../up", str(tmp_path / "rooted"), "\x1b[31m[bold]\nx", "n" * 300, "a%2Fb", "a/b"]
    recipe = make_recipe({name: {"files": write("a.jsonl", ["hello"])} for name in names})
    found = run("prepare", recipe, "--out", "out")
    assert "\\x1b[31m[bold]\\nx: " in found.out
    assert len(list(tmp_path.glob("out/*/manifest.json"))) == len(names)
    assert {path.name for path in tmp_path.iterdir()} == {"a.jsonl", recipe, "cache", "out"}
    assert len(run("verify", "out", "--json").json["sources"]) == len(names)


def test_out_overwrites_nothing(run, web, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").touch()
    assert "not a store" in run("prepare", web, "--out", "mine").err
    run("prepare", web, "--out", "out")
    assert "another store" in run("prepare", web, "--holdout", 0.5, "--out", "out").err


def test_damage_is_not_copied(run, web, cache, flip, tmp_path):
    run("prepare", web)
    flip(damaged := next(cache.glob("shards/*/tokens.npy")))
    assert str(damaged) in run("prepare", web, "--out", "place/out").err
    assert not list((tmp_path / "place").iterdir())
