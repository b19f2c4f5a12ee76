"""Reads the files of programs/, and compares findings with their marks (programs/README.md)."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from support.program import check_targets

FOLDER = Path(__file__).parent / "programs"
# With these off, no run of Dynamo is needed.
NO_DYNAMO = {"graph-break": "off", "recompile": "off"}

_CELL = re.compile(r"^# %% (\w+)(?: ranks=(\d+))?( slow)?$", re.MULTILINE)
_MARK = re.compile(r'# expect: ([a-z-]+)(?: "(.*)")?$')


@dataclass(frozen=True)
class Program:
    name: str
    text: str
    ranks: int
    slow: bool

    def complaints(self, checked):
        """How the findings differ from the marks."""
        marks = {
            (number, mark[1]): mark[2] or ""
            for number, line in enumerate(self.text.splitlines(), 1)
            if (mark := _MARK.search(line))
        }
        found = [] if checked.complete else [f"incomplete: {checked.diagnostics}"]
        for (line, rule), text in marks.items():
            if not any(
                (each["file"], each["line"], each["rule"]) == (self.name, line, rule)
                and text in each["message"]
                for each in checked.problems
            ):
                found.append(f"missing at line {line}: {rule} {text}")
        found += [
            f"unexpected at {each['file']}:{each['line']}: {each['rule']} {each['message']}"
            for each in checked.problems
            if (each["line"], each["rule"]) not in marks
        ]
        return found


def read_programs(folder=FOLDER):
    """Each cell keeps the line numbers that it has in its file."""
    programs = []
    for path in sorted(folder.glob("*.py")):
        source = path.read_text(encoding="utf-8")
        cells = list(_CELL.finditer(source))
        ends = [cell.start() for cell in cells[1:]] + [len(source)]
        for cell, end in zip(cells, ends, strict=False):
            head = source[: cells[0].start()]
            gap = "\n" * source.count("\n", len(head), cell.start())
            text = head + gap + source[cell.start() : end]
            programs.append(
                Program(f"{path.stem}_{cell[1]}.py", text, int(cell[2] or 2), bool(cell[3]))
            )
    return programs


def check_programs(folder, programs):
    shutil.copy(FOLDER / "header.py", folder)
    for program in programs:
        (folder / program.name).write_text(program.text, encoding="utf-8")
    targets = {each.name: {"world-size": each.ranks, "rules": NO_DYNAMO} for each in programs}
    return check_targets(folder, targets)
