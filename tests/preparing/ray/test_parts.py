"""`prepare --part I/N`, as a Slurm array runs it."""

import pytest

from tokenloom.preparing.parts import Part
from tokenloom.preparing.tasks import Task


def built(result):
    return sum(source["shards_built"] for source in result["sources"].values())


@pytest.mark.parametrize("numbers", [[0, 1, 2], [3, 1, 2]])
def test_the_parts_leave_the_last_prepare_nothing_to_tokenize(run, corpus, cache, tmp_path, contents, numbers):
    shares = [built(run(corpus, "--part", f"{number}/3")[1]) for number in numbers]
    assert all(shares)
    assert not list(cache.glob("stores/*"))
    assert built(run(corpus)[1]) == 0
    assert built(run(corpus, "--cache-dir", tmp_path / "alone")[1]) == sum(shares)
    assert contents(cache) == contents(tmp_path / "alone")
    assert run(corpus, "--part", "0/3")[1]["sources"]["web"]["status"] == "hit"


def test_the_last_prepare_builds_a_part_that_failed(run, corpus, tmp_path):
    lost = built(run(corpus, "--part", "1/2", "--cache-dir", tmp_path / "lost")[1])
    run(corpus, "--part", "0/2")
    assert built(run(corpus)[1]) == lost > 0


def test_parts_on_machines_of_their_own_meet_on_object_storage(run, corpus, s3, tmp_path, monkeypatch):
    for machine, flags in enumerate([["--part", "0/2"], ["--part", "1/2"], []]):
        monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / str(machine)))
        status, result, _ = run(corpus, "--cache-dir", s3, *flags)
        assert (status, bool(built(result))) == (0, bool(flags))


@pytest.mark.parametrize("count", [1, 4, 100])
def test_each_task_is_in_one_part_and_parts_are_even(count):
    tasks = [Task(str(number), "train", [], 0, None, False, number * 37 % 50) for number in range(60)]
    parts = [Part(number, count).of(tasks, turn=3) for number in range(count)]
    assert sorted(int(task.key) for part in parts for task in part) == list(range(60))
    sizes = [sum(task.size for task in part) for part in parts]
    assert max(sizes) - min(sizes) < 50


@pytest.mark.parametrize("flags", [["3"], ["4/3"], ["0/0"], ["/8"], ["0/2", "--check"], ["0/2", "--out", "store"]])
def test_a_wrong_part_is_refused(run, corpus, flags):
    status, _, err = run(corpus, "--part", *flags)
    assert status == 2
    assert err.startswith("error: --part")
