"""Measures shardlens beside its peers on tests/workloads/decoder.py, and prints a table.

docs/performance.md says what each figure means. Run it on a machine that does nothing else.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

from bench.libraries import PROJECTS
from support.program import WORKLOADS, shardlens, write_targets
from support.session import Session


class Workload(NamedTuple):
    size: str
    ranks: int
    tp: int
    hidden: int

    def __str__(self):
        return f"{self.size}, {self.ranks:,} ranks"


WORKLOAD_NAMES = {
    "tiny": Workload("tiny", 8, 4, 768),
    "8b": Workload("8b", 64, 8, 14336),
    "405b-64": Workload("405b", 64, 8, 53248),
    "405b": Workload("405b", 16384, 8, 53248),
}
HOVERED = "hidden = F.silu"
SAMPLE_SECONDS = 0.05
SLOW_SAMPLES = 40  # Counting shared pages is slow, so only every so many samples do.


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parts = [*WORKLOAD_NAMES, "validate", "unused", "ranks", *PROJECTS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all")
    parser.add_argument("--edits", type=int, default=5, help="of each kind; the median counts")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-cold-check", dest="cold_check", action="store_false")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_CACHE_HOME"] = f"{temporary}/cache"
        for part in options.parts or parts:
            workload = WORKLOAD_NAMES.get(part, WORKLOAD_NAMES["tiny"])
            folder = Path(shutil.copytree(WORKLOADS, f"{temporary}/{part}"))
            args = ["--size", workload.size, "--tp", str(workload.tp)]
            write_targets(folder, {"decoder.py": {"world-size": workload.ranks, "args": args}})
            if part == "validate":
                measure_validation(folder, options)
            elif part == "unused":
                measure_unused_module(folder, options)
            elif part in PROJECTS:
                measure_library(part, folder, options)
            elif part == "ranks":
                measure_world_sizes(folder)
            else:
                measure_capture(folder, workload, options)


def measure_capture(folder, workload, options):
    print(f"\n{workload}")
    peer = None
    if not options.no_peers:
        command = [sys.executable, "debug_mode.py", *map(str, workload[:3])]
        peer = seconds(run_quietly, command, folder)
        if peer < 30:
            peer = min(peer, seconds(run_quietly, command, folder))
        report("DebugMode in a fresh process", peer)
    script = folder / "decoder.py"
    start = time.perf_counter()
    with Session(script) as session:
        with PeakMemory(session) as memory:
            session.wait_for_hover(HOVERED, "DTensor")
            report("start to first hover", time.perf_counter() - start)
            session.wait_until_current()
            report("start to end of capture", time.perf_counter() - start)
            print(f"  captures after an edit of a comment: {captures_after_comment(session)}")
            measure_edits(session, workload, options.edits, peer)
        # The sampling thread would hold this interpreter's lock for milliseconds.
        measure_requests(session)
    print(f"  largest process: {memory.peak / 1e6:.0f} MB")
    print(f"  all processes: {memory.together / 1e6:.0f} MB")
    report("reopening to hover", statistics.median(reopen(script) for _ in range(5)))
    if options.cold_check:
        report("a cold check", seconds(check, folder, "--no-cache"), peer)
    check(folder)
    report("check again", statistics.median(seconds(check, folder) for _ in range(5)))


def measure_edits(session, workload, count, peer):
    """Each edit comes while the capture before it still runs, as when somebody types."""

    def edit(old, new, expected):
        start = time.perf_counter()
        session.replace(old, new)
        session.wait_for_hover(HOVERED, expected)
        fresh = time.perf_counter() - start
        session.wait_for_hover(HOVERED, "gradient")
        return fresh, time.perf_counter() - start

    sizes = [workload.hidden + 64 * number for number in range(count + 1)]
    kinds = {
        "code": [edit("* self.up(x)", f"* self.up(x) * {n + 2}", "DTensor") for n in range(count)],
        "a size": [edit(f" {a},", f" {b},", f"{b}]") for a, b in itertools.pairwise(sizes)],
    }
    for kind, times in kinds.items():
        fresh, whole = map(statistics.median, zip(*times, strict=True))
        report(f"edit of {kind} to fresh hover", fresh, peer)
        report(f"edit of {kind} to hover with gradient", whole, peer)


def captures_after_comment(session):
    session.states.clear()
    session.replace("class Block", "# A comment.\n\n\nclass Block")
    time.sleep(1)
    session.state()
    return session.states.count("capturing")


def measure_requests(session):
    session.replace("F.silu(self", "F.silu(2 * self")
    times = []
    while len(times) < 2000 and (not times or session.state() == "capturing"):
        times += [seconds(session.hover, "normed = "), seconds(session.hints, 50, 110)]
        time.sleep(0.01)
    p99 = statistics.quantiles(times, n=100, method="inclusive")[98]
    report(f"hover and hints during a capture, p99 of {len(times)}", p99)


def reopen(script):
    start = time.perf_counter()
    with Session(script) as session:
        session.wait_for_hover(HOVERED, "gradient")
        return time.perf_counter() - start


def measure_unused_module(folder, options):
    def edit(session, number):
        session.replace("* self.up(x)", f"* self.up(x) * {number + 2}")
        session.wait_for_hover(HOVERED, "DTensor")

    print("\nan edit of tiny, with an unused module of 20,000 lines")
    function = "def f{0}(x, y):\n    z = x * {0} + y.mean()\n    return z.sum() / len(x)\n\n"
    (folder / "unused.py").write_text("".join(map(function.format, range(5000))))
    script = folder / "decoder.py"
    for name, extra in (("without", ""), ("with", "import unused\n")):
        script.write_text(
            script.read_text().replace("import argparse\n", f"import argparse\n{extra}")
        )
        with Session(script) as session:
            session.wait_until_current()
            times = [seconds(edit, session, number) for number in range(4 * options.edits)]
        report(f"{name} it", statistics.median(times))


def measure_world_sizes(folder):
    print("\nthe CPU time of a cold check of tiny")
    for ranks in (16384, 1 << 20):
        report(f"{ranks:,} ranks", cpu_time_of_check(folder, f"--world-size={ranks}"))


def measure_library(name, folder, options):
    def edit(old, new):
        session.replace(old, new)
        session.wait_for_hover(project.hovered, "[")

    print(f"\n{name}, 8b")
    project = PROJECTS[name](folder)
    with Session(project.file, folder) as session:
        session.wait_until_current()
        for kind, old, new in (
            ("code", project.edited, f"{project.edited} * 2"),
            ("the set-up", project.in_set_up, f"_ = 0; {project.in_set_up}"),
        ):
            times = [seconds(edit, old, new) for _ in range(options.edits)]
            report(f"edit of {kind} to fresh hover", statistics.median(times))
    if options.cold_check:
        report("the CPU time of a cold check", cpu_time_of_check(folder))


def cpu_time_of_check(folder, *arguments):
    before = sum(os.times()[2:4])
    check(folder, "--no-cache", *arguments)
    return sum(os.times()[2:4]) - before


def check(folder, *arguments):
    finished = shardlens("check", *arguments, cwd=folder)
    assert finished.returncode == 0, finished.stdout + finished.stderr


def measure_validation(folder, options):
    def validate():
        finished = shardlens("validate", "--no-cache", cwd=folder)
        assert finished.returncode == 0, finished.stdout + finished.stderr

    print("\nvalidation of tiny, 8 ranks")
    peer = None
    if not options.no_peers:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        script = ["--nproc-per-node", "8", "decoder.py", "--device", "cpu"]
        peer = seconds(run_quietly, torchrun + script, folder)
        report("torchrun on Gloo", peer)
    report("first use, which builds the backend", seconds(validate))
    report("lockstep", min(seconds(validate) for _ in range(2)), peer)


class PeakMemory(threading.Thread):
    def __init__(self, session):
        super().__init__()
        self.peak = self.together = 0
        self._session = session
        self._finished = threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._finished.set()
        self.join()

    def run(self):
        for sample in itertools.count():
            if self._finished.wait(SAMPLE_SECONDS):
                return
            self.peak = max(self.peak, self._session.largest_process())
            if sample % SLOW_SAMPLES == 0:
                self.together = max(self.together, self._session.all_processes())


def run_quietly(command, folder):
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def report(what, time_taken, peer=None):
    figure = f"{time_taken * 1000:.1f} ms" if time_taken < 0.2 else f"{time_taken:.2f} s"
    print(f"  {what}: {figure}" + (f", {peer / time_taken:.1f}x" if peer else ""), flush=True)


if __name__ == "__main__":
    main()
