"""`shardlens compare`. After the first call, the runs come from the cache."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.program import shardlens

TRAINING = Path(__file__).with_name("training.py")
HOSTILE = '=1+<b>"x"'
CALL = ("compare", TRAINING, "--world-size", 1, "--vary", f"batch=1,{HOSTILE},400,8")
ARGUMENTS = ("--", "--way", "plain", "--batch", "{batch}")


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")

    def run(*options):
        result = shardlens(*CALL, *options, *ARGUMENTS, cwd=folder)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_what_fits_comes_first_and_the_rest_has_its_reason(compare):
    best, small, large, broken = json.loads(compare("--format", "json"))["runs"]
    assert (best["values"], best["world_size"], best["reason"]) == ({"batch": "8"}, 1, None)
    assert best["samples_per_second"] == pytest.approx(8 / best["estimate"]["step_seconds"])
    assert best["samples_per_second"] > small["samples_per_second"]
    assert not large["estimate"]["fits"]
    assert large["reason"].startswith("does not fit")
    assert (broken["estimate"], broken["samples_per_second"]) == (None, None)
    assert "invalid int value" in broken["reason"]


def test_values_stay_text_in_a_spreadsheet(compare):
    rows = list(csv.DictReader(compare("--format", "csv").splitlines()))
    assert [row["batch"] for row in rows] == ["8", "1", "400", f"'{HOSTILE}"]
    assert [row["fits"] for row in rows] == ["true", "true", "false", ""]


def test_the_table_names_the_best_and_the_plot_has_each_estimate(compare, tmp_path):
    assert compare("--plot", tmp_path / "plot.svg").endswith("Best: batch=8 on 1 rank\n")
    points = ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}circle")
    assert len(points) == 3
    assert float(points[0].get("cy")) < float(points[1].get("cy"))
    assert float(points[0].get("cx")) < float(points[2].get("cx"))


def test_a_pipeline_is_compared_with_all_its_stages(tmp_path):
    call = ("compare", "--vary", "n=1,4", TRAINING, "--world-size", 2, "--format", "json")
    result = shardlens(*call, "--", "--way", "pipeline", "--chunks={n}", cwd=tmp_path)
    runs = json.loads(result.stdout)["runs"]
    assert [run["values"]["n"] for run in runs] == ["4", "1"]
    assert all(len(run["estimate"]["ranks"]) == 2 for run in runs)


TEN = ",".join("0123456789")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--vary a -- {a}", "`--vary a` has no `=`"),
        ("--vary =1 -- {a}", "needs a name"),
        ("--vary a=1,,2 -- {a}", "`--vary a` has an empty value"),
        ("--vary a=1,1 -- {a}", "has the value `1` twice"),
        ("--vary a=1 --vary a=2 -- {a}", "`--vary a` is given twice"),
        ("--vary a=1,2 -- --a 1", "no argument of the script has `{a}`"),
        ("--vary a=1,2 -- {a} {b}", "`{b}` has no values"),
        ("", "nothing to compare"),
        (f"--vary a={TEN} --vary b={TEN} --vary c={TEN} --world-size 1,2", "2000 combinations"),
        ("--vary a=1,2 --gpu h10 -- {a}", "there is no GPU called `h10`"),
        ("--vary a=1,2 --plot train.py -- {a}", "the plot would overwrite"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_runs(tmp_path, options, message):
    result = shardlens("compare", TRAINING, *options.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "starting Python" not in result.stderr
