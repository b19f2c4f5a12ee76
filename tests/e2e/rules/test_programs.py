"""Other scripts of the same kinds as the cases: programs/README.md says how they are marked."""

import pytest

from e2e.rules.marked_programs import check_programs, read_programs

PROGRAMS = read_programs()
USUAL = [program for program in PROGRAMS if not program.slow]
SLOW = [program for program in PROGRAMS if program.slow]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return check_programs(tmp_path_factory.mktemp("programs"), USUAL)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return check_programs(tmp_path_factory.mktemp("programs"), SLOW)


@pytest.mark.parametrize("program", USUAL, ids=lambda program: program.name)
def test_findings_are_those_marked(usual, program):
    assert program.complaints(usual[program.name]) == []


@pytest.mark.slow
@pytest.mark.parametrize("program", SLOW, ids=lambda program: program.name)
def test_findings_are_those_marked_in_further_programs(slow, program):
    assert program.complaints(slow[program.name]) == []
