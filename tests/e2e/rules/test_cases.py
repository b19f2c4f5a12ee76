"""Every script of tests/cases gets its rule at its line, and correct code gets no warning."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import CASES, WORKLOADS, check_targets, environment

EXPECTED = json.loads((CASES / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    shutil.copytree(CASES, folder, dirs_exist_ok=True)
    shutil.copy(WORKLOADS / "decoder.py", folder)
    targets = {
        name: {
            "world-size": case["world_size"],
            "rules": {} if case["rule"] == "graph-break" else NO_DYNAMO,
        }
        for name, case in EXPECTED.items()
    }
    decoder = {"args": ["--tp", "2"], "world-size": 4, "rules": NO_DYNAMO}
    return check_targets(folder, {**targets, "decoder.py": decoder})


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_gets_its_rule_and_no_other(checked, name):
    rule, lines = EXPECTED[name]["rule"], EXPECTED[name]["lines"]
    result = checked[name]
    assert result.complete
    assert [found for found in result.problems if found["rule"] != rule] == []
    if rule not in (None, "wrong-result"):
        assert result.lines_of(rule)
        assert set(result.lines_of(rule)) <= set(lines)


def test_the_decoder_gets_no_warning(checked):
    assert checked["decoder.py"].complete
    assert checked["decoder.py"].problems == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gqa_kv_heads.py", "2 KV heads do not divide over tp=4"),
        ("clip_grad_2d.py", "different meshes, (dp=2) and (dp=2, tp=2)"),
        ("rotary_table.py", "`model.cos` is a plain tensor"),
        ("local_scale_kernel.py", "`gain` gets a different gradient on each `tp` rank"),
        ("save_on_main_rank.py", "all_gather on `dp` while rank 1 waits in barrier"),
        ("shift_sequence.py", "implicit all_gather on `tp`: 16 KiB a step"),
    ],
)
def test_a_message_speaks_in_the_scripts_terms(checked, name, text):
    assert text in checked[name].diagnostics[0]["message"]


def test_a_hang_shows_where_the_other_rank_stands(checked):
    (hang,) = checked["save_after_training.py"].problems
    assert [(each["line"], each["message"]) for each in hang["related"]] == [
        (20, "rank 1 stands here, in barrier on `dp`")
    ]


def test_the_decoders_peak_memory_is_near_that_of_pytorchs_tracker(checked):
    tracked = subprocess.run(
        [sys.executable, Path(__file__).with_name("track_memory.py"), "4", "2"],
        env=environment(PYTHONPATH=str(WORKLOADS)),
        capture_output=True,
        check=True,
    )
    assert checked["decoder.py"].target["peak_memory"] == pytest.approx(
        int(tracked.stdout), rel=0.1
    )
