"""One process imports for all ranks, and no rank can tell."""

import ast
import math
import textwrap
import time

import pytest

from shardlens.worker.processes import usable_cores
from support.program import WORKLOADS, write_files

pytestmark = pytest.mark.compat

RANKS = 3
SCRIPT = """
    import os
    import library
    import torch.distributed as dist

    dist.init_process_group("gloo")
    print(repr((library.IMPORTER, library.value(), int(os.environ["RANK"]), dist.get_rank())))
"""


def run(worker, folder, code, installed=True, **fields):
    """Returns how many processes imported a library with this code, and each rank's `value()`."""
    place = folder / "site-packages" if installed else folder
    head = "import ctypes, os, random, subprocess, threading, torch\n"
    importer = "IMPORTER = getattr(os, 'get' + 'pid')()\n"
    write_files(place, {"library.py": head + textwrap.dedent(code) + "\n" + importer})
    ranks = worker.run_together(folder, SCRIPT, RANKS, env={"PYTHONPATH": str(place)}, **fields)
    importers, values = set(), []
    for rank, outcome in ranks.items():
        assert outcome.records[0][1]["rank"] == rank
        assert outcome.ending, outcome
        importer, value, *own = ast.literal_eval(outcome.output.splitlines()[-1])
        assert own == [rank, rank]
        importers.add(importer)
        values.append(value)
    return len(importers), values


def at_import(expression):
    return f"found = {expression}\nvalue = lambda: found"


@pytest.mark.parametrize("installed", [True, False])
def test_a_library_is_imported_once(torch_worker, tmp_path, installed):
    code = """
        table, kept = torch.arange(3), random.Random()
        value = lambda: (table.sum().item(), random.random(), kept.random())
    """
    importers, values = run(torch_worker, tmp_path, code, installed)
    assert importers == 1
    assert [len(set(column)) for column in zip(*values, strict=True)] == [1, RANKS, RANKS]


def test_a_question_about_the_machine_parts_no_ranks(torch_worker, tmp_path):
    code = at_import("__import__('platform').architecture()[0]")
    assert run(torch_worker, tmp_path, code) == (1, ["64bit"] * RANKS)


@pytest.mark.parametrize(
    "expression",
    [
        "int(os.environ['RANK'])",
        "int(os.environb[b'LOCAL_RANK'])",
        "int(dict(os.environ)['RANK'])",
        "int(os.environ.copy()['ROLE_RANK'])",
        "int(subprocess.check_output('echo $RANK', shell=True))",
        "int(ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(ctypes.cast("
        "ctypes.CDLL(None).getenv, ctypes.c_void_p).value)(b'RANK'))",
        "torch.cuda.current_device()",
        "torch.ones(1, device='cuda').device.index",
        "os.waitpid(os.fork() or os._exit(int(os.getenv('RANK'))), 0)[1] >> 8",
        "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit("
        "lambda: int(os.environ['RANK'])).result()",
    ],
)
def test_a_library_that_asks_for_its_rank_gets_its_own(torch_worker, tmp_path, expression):
    assert run(torch_worker, tmp_path, at_import(expression)) == (RANKS, [0, 1, 2])


@pytest.mark.parametrize(
    ("expression", "installed"),
    [
        ("random.random()", True),
        ("torch.rand(1).item()", True),
        ("torch.initial_seed()", True),
        ("hash(random.getstate())", True),
        ("torch.cuda.initial_seed()", True),
        ("__import__('tempfile').mkdtemp()", True),
        ("random.Random().random()", True),
        ("__import__('secrets').randbelow(1 << 60)", True),
        ("torch.Generator().seed()", True),
        ("os.getpid()", False),
        ("__import__('multiprocessing').current_process().pid", False),
        ("__import__('timeit').default_timer()", False),
        ("threading.get_native_id()", False),
        ("__import__('time').time_ns()", False),
        ("str(__import__('datetime').datetime.now())", False),
        ("__import__('uuid').uuid4().hex", True),
    ],
)
def test_what_differs_between_processes_differs(torch_worker, tmp_path, expression, installed):
    _, values = run(torch_worker, tmp_path, at_import(expression), installed)
    assert len(set(values)) == RANKS


@pytest.mark.parametrize("names", ["*", "time_ns", "perf_counter_ns as time_ns"])
def test_a_clock_differs_however_it_is_imported(torch_worker, tmp_path, names):
    code = f"from time import {names}\n{at_import('time_ns()')}"
    _, values = run(torch_worker, tmp_path, code, installed=False)
    assert len(set(values)) == RANKS


@pytest.mark.parametrize(
    "code",
    [
        "file = open('data', 'rb', buffering=0)\nvalue = lambda: file.read(2).decode()",
        "print('ok', file=open('new', 'w'), end='', flush=True)\nvalue = open('new').read",
        "torch.save('ok', 'new')\nvalue = lambda: torch.load('new')",
        "os.environ['GROUP_RANK'] = 'ok'\nvalue = lambda: os.environ['GROUP_RANK']",
        "random.seed(0)\nvalue = lambda: 'ok' * (random.random() == random.Random(0).random())",
        "import multiprocessing as mp\npool = mp.Pool(1)\nvalue = lambda: pool.apply(str, ['ok'])",
        """
        import contextlib
        with contextlib.redirect_stdout(None):
            os.environ['RANK']
        value = lambda: 'ok'
        """,
        """
        done = threading.Event()
        thread = threading.Thread(target=done.wait, daemon=True)
        thread.start()
        value = lambda: 'ok' * thread.is_alive()
        """,
        """
        import mmap
        memory = mmap.mmap(-1, 1)
        def value():
            memory[0] += 1
            torch.distributed.barrier()
            return 'ok' * memory[0]
        """,
    ],
)
def test_each_rank_has_its_own_of_what_an_import_made(torch_worker, tmp_path, code):
    (tmp_path / "data").write_text("ok....")
    assert run(torch_worker, tmp_path, code)[1] == ["ok"] * RANKS


@pytest.mark.parametrize("expression", ["default_rng().random()", "get_state()[1][0]"])
def test_numpy_draws_differ(torch_worker, tmp_path, expression):
    pytest.importorskip("numpy")
    code = "import numpy\n" + at_import(f"float(numpy.random.{expression})")
    assert len(set(run(torch_worker, tmp_path, code)[1])) == RANKS


def test_the_first_rank_has_time_to_wait_for_those_that_import_after_it(torch_worker, tmp_path):
    code = "import time\ntime.sleep(1.6)\n" + at_import("random.random()")
    seconds = 3 / math.ceil(RANKS / usable_cores())
    assert run(torch_worker, tmp_path, code, timeout=seconds)[0] == RANKS


def test_ranks_start_while_other_runs_end(torch_worker, tmp_path):
    write_files(tmp_path, {"other/train.py": ""})
    for delay in range(12):
        other = torch_worker.start(tmp_path / "other", "import time; time.sleep(60)")
        ranks = torch_worker.start(tmp_path, "import os", world_size=4, ranks=[0, 1, 2, 3])
        torch_worker.wait(ranks, until=lambda outcome: outcome.records)
        time.sleep(delay / 200)
        torch_worker.cancel(other)
        assert all(torch_worker.wait(ranks, rank=rank).ending for rank in range(4))


def test_the_variables_of_any_launcher_are_the_ranks_own(torch_worker, tmp_path):
    source = "import os\nprint(os.environ['SLURM_PROCID'], os.environ['SLURM_LOCALID'])"
    fields = {"launcher": "srun", "env": {"SLURM_LOCALID": "7"}}
    ranks = torch_worker.run_together(tmp_path, source, 2, **fields)
    assert [outcome.output for outcome in ranks.values()] == ["0 7\n", "1 7\n"]


@pytest.mark.parametrize(
    ("code", "ending", "cause"),
    [("import missing", "raised", "exited"), ("import os; os.abort()", None, "crashed")],
)
def test_a_failure_in_the_imports_is_that_of_each_rank(torch_worker, tmp_path, code, ending, cause):
    ranks = torch_worker.run_together(tmp_path, f"{code}\nimport torch", RANKS)
    assert [(each.ending, each.exit["cause"]) for each in ranks.values()] == [
        (ending, cause)
    ] * RANKS


def test_the_traces_are_those_of_ranks_that_start_apart(torch_worker, tmp_path):
    def traces(first_line):
        source = f"{first_line}\nimport torch\ntable = torch.ones(2) * 2\n{decoder}"
        ranks = torch_worker.run_together(tmp_path, source, 4, args=["--tp", "2"])
        return [[r for r in each.records if r[0] != "file"] for each in ranks.values()]

    decoder = (WORKLOADS / "decoder.py").read_text()
    assert traces("pass") == traces("held = open(__file__)")
