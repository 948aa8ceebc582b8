"""A run of `prepare` that is cut short says why, loses nothing, and is finished by the next one."""

import json
import signal
import sys
from collections import Counter

import pytest
from faults import scenes
from faults.children import in_new_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, limits and capabilities")


def assert_nothing_lost(outcome):
    assert outcome["sound"] and outcome["kept"] and outcome["same"], outcome


def test_a_kill_at_any_of_100_moments_ends_in_the_same_store(tmp_path):
    outcomes = in_new_python(scenes.kills, tmp_path)
    assert len(outcomes) == 100
    for outcome in outcomes:
        assert outcome["status"] == -signal.SIGKILL, outcome
        assert_nothing_lost(outcome)
    stages = Counter(outcome["out"] for outcome in outcomes)
    assert {"shards", "selection", "manifest", "publishing", "copying"} <= stages.keys(), stages
    assert len({outcome["left"] for outcome in outcomes}) >= 3


def test_ctrl_c_is_one_message_and_loses_nothing(tmp_path):
    for outcome in in_new_python(scenes.interrupts, tmp_path):
        assert (outcome["status"], outcome["err"]) == (130, "Interrupted. Finished shards are kept.\n"), outcome
        assert_nothing_lost(outcome)


def test_a_full_disk_is_one_message_while_tokenizing_selecting_or_copying(tmp_path):
    outcomes = in_new_python(scenes.full_disks, tmp_path)
    for case, outcome in outcomes.items():
        if outcome["status"]:
            assert outcome["status"] == 2 and outcome["err"].count("\n") == 1, (case, outcome)
            assert "cannot write" in outcome["err"] and "space" in outcome["err"], (case, outcome)
        assert_nothing_lost(outcome)
    failed = Counter(case.split()[0] for case, outcome in outcomes.items() if outcome["status"])
    assert min(failed[stage] for stage in ("prepare", "select", "copy")) >= 4


def test_an_index_that_does_not_fit_on_the_disk_is_built_in_memory(tmp_path):
    found = in_new_python(scenes.full_disks_under_an_index, tmp_path)
    assert found["full"] == [{"status": 0, "out": "", "err": "", "left": []}] * 3
    assert found["same"] and found["indexes"]


def test_a_read_only_cache_serves_a_hit_and_explains_a_miss(tmp_path):
    found = in_new_python(scenes.read_only, tmp_path)
    for use in ("prepare", "load", "verify"):
        assert (found[use]["status"], found[use]["err"]) == (0, ""), use
    assert found["miss"]["status"] == 2
    assert "cannot write to the cache (Permission denied). Make it writable" in found["miss"]["err"]
    assert found["same"]


def test_32_ranks_prepare_at_once_and_share_one_store(tmp_path):
    found = in_new_python(scenes.ranks, tmp_path)
    assert [(rank["status"], rank["err"]) for rank in found["ranks"]] == [(0, "")] * 32
    assert [json.loads(rank["out"]) for rank in found["ranks"]] == found["rows"]
    assert found["same"] and not found["tmp"]
