"""An answer from a snapshot comes early, and never changes the result."""

import contextlib
import random
import re
import time

import pytest

from shardlens.worker.processes import family
from support.program import write_files, write_targets
from support.session import Session, wait_until
from support.worker import has_ended

MODEL = """
    import functools, time
    import torch
    import slow_library
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    WIDTH = 8
    mesh = init_device_mesh("cpu", (2,))
    weight = DTensor.from_local(torch.ones(WIDTH, WIDTH), mesh, [Shard(1 % 2)])
    product = weight @ weight.t()


    def scaled(factor):
        def decorate(function):
            return functools.wraps(function)(lambda *a: function(*a).repeat(1, 1, factor))
        return decorate


    def rows():
        return int(open("rows.txt").read()) * 1


    class Block(nn.Module):
        def __init__(self, copies=1):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)
            self.tile = lambda x: x.repeat(copies, 1, 1)

        @scaled(1)
        def forward(self, x, extra=1):
            inner = self.tile(self.linear(x[:1, :, :WIDTH])).repeat(1, extra, 1)[:, :99]
            return inner


    class Model(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = block(x)
                time.sleep(600 * hasattr(Block, "stops"))
            return x


    model = Model(Block(), Block())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        result = model(torch.ones(1, rows(), WIDTH))
        result.sum().backward()
        optimizer.step()
"""
# What stands before a number that an edit changes.
PLACES = {
    "body": "[:, :",
    "signature": "extra=",
    "decorator": "@scaled(",
    "closure": "copies=",
    "global": "WIDTH = ",
    "plan": "[Shard(",
    "function that has run": ".read()) * ",
}


SLOW_LIBRARY = """
    import os, time
    time.sleep(0.4)
    IMPORTED_BY, REGISTRY = os.getpid(), {}

    def stop_unless_forked():
        time.sleep(600 * (os.getpid() == IMPORTED_BY))

    def stop_if_registered():
        time.sleep(600 * len(REGISTRY))

    def widen(x):
        return x
"""


@pytest.fixture
def open_project(tmp_path):
    """Its first file is open. It has an installed library that is slow to import."""

    def start(files, world_size=1):
        write_files(tmp_path, files | {"site-packages/slow_library.py": SLOW_LIBRARY})
        env = {"PYTHONPATH": str(tmp_path / "site-packages")}
        write_targets(tmp_path, {"train.py": {"world-size": world_size, "env": env}})
        started = sessions.enter_context(Session(tmp_path / next(iter(files)), tmp_path))
        started.wait_until_current()
        return started

    with contextlib.ExitStack() as sessions:
        yield start


@pytest.fixture
def session(open_project):
    return open_project({"train.py": MODEL, "rows.txt": "4"}, world_size=2)


def test_an_early_hover_says_that_it_is_of_one_layer(session):
    session.replace("[:, :99]", "[:, :3]\n        # Later lines move.\n")
    session.replace("return inner", "Block.stops = True; return inner")
    session.wait_for_hover("inner =", "f32[1, 3, 8]")
    assert "of one layer so far" in session.hover("inner =")

    session.replace("Block.stops = True; ", "")
    session.wait_until_current()
    assert "one layer" not in session.hover("inner =")
    assert "f32[1, 3, 8]" in session.hover("inner =")


def test_a_further_edit_goes_on_from_just_before_the_function(tmp_path):
    source = """
        import time, torch
        from torch import nn

        class First(nn.Module):
            def forward(self, x):
                first = x.repeat(2)
                return torch.ones(time.time_ns() // 1000 % 9973), first

        class Second(nn.Module):
            def forward(self, x):
                stamp = x[0]
                second = x[1].repeat(3)
                return second

        model = nn.Sequential(First(), Second(), nn.Identity())
        model[2].register_forward_pre_hook(lambda *_: time.sleep(600 * hasattr(Second, "stops")))
        model(torch.ones(1, requires_grad=True)).sum().backward()
    """
    write_files(tmp_path, {"train.py": source})
    write_targets(tmp_path, {"train.py": {"world-size": 1}})
    with Session(tmp_path / "train.py") as session:

        def stamp_after(old, new, size):
            session.replace(old, new)
            session.wait_for_hover("second =", f"f32[{size}]")
            return session.hover("stamp =")

        session.wait_until_current()
        stamp = stamp_after("repeat(3)", "repeat(4); Second.stops = True", 8)
        assert stamp_after("repeat(4)", "repeat(5)", 10) == stamp
        assert stamp_after("repeat(5)", "repeat(6)", 12) == stamp
        # A typo costs no snapshot.
        session.replace("stamp = x[0]", "stamp = = x[0]")
        time.sleep(1)
        session.replace("repeat(6)", "repeat(7)")
        assert stamp_after("stamp = = x[0]", "stamp = x[0]", 14) == stamp
        # `First` has run in that snapshot, so the one before it answers.
        stamp_after("x.repeat(2)", "x.repeat(3)", 21)
        stamp_after("x.repeat(3)", "x.repeat(4)", 28)


LAYERS = """
    import torch, slow_library
    from parts import sizes
    {at_import}

    class Layer(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, sizes.WIDTH)

        def forward(self, x):
            hidden = slow_library.widen(super().forward(x))
            return hidden
"""


def project_with(at_import):
    return {
        "parts/layers.py": LAYERS.format(at_import=at_import),
        "parts/sizes.py": "WIDTH = 3",
        "train.py": """
            import torch
            from parts import layers
            layers.Layer()(torch.ones(2)).sum().backward()
        """,
    }


def test_an_edit_of_the_set_up_does_not_wait_for_libraries(open_project):
    session = open_project(project_with("\n" * 50 + "    table = torch.ones(5)"))
    session.replace("\n" * 50 + "table = torch.ones(5)", "table = torch.ones(6)")
    session.replace("sizes.WIDTH)", "sizes.WIDTH + 1); slow_library.stop_unless_forked()")
    session.wait_for_hover("hidden =", "f32[4]")
    assert "provisional" in session.hover("hidden =")
    assert "f32[6]" in session.hover("table =")
    assert "f32[5]" not in session.hover("table =")
    session.replace("WIDTH + 1", "WIDTH + 2")
    session.wait_for_hover("hidden =", "f32[5]")
    assert session.state() == "capturing"

    session.replace("; slow_library.stop_unless_forked()", "")
    session.wait_until_current()
    assert "provisional" not in session.hover("hidden =")
    # The full run has left a snapshot with the new set-up.
    session.replace("return hidden", "slow_library.stop_unless_forked(); return hidden")
    session.wait_for_hover("hidden =", "f32[5]")


@pytest.mark.parametrize(
    ("at_import", "size"),
    [
        ("slow_library.widen = lambda x, old=slow_library.widen: old(x).repeat(2)", 8),
        ("assert not slow_library.REGISTRY; slow_library.REGISTRY[0] = 0", 4),
        ("slow_library.stop_if_registered(); slow_library.REGISTRY[0] = 0", 4),
    ],
)
def test_what_a_second_import_would_change_is_never_shown(open_project, at_import, size):
    session = open_project(project_with(at_import))
    session.replace("sizes.WIDTH)", "sizes.WIDTH + 1)")

    def is_right_at_last():
        hover = session.hover("hidden =")
        assert "stale" in hover or f"f32[{size}]" in hover
        assert not session.errors()
        return "stale" not in hover and session.state() == "current"

    start = time.monotonic()
    wait_until(is_right_at_last)
    # A preview that hangs is given up only after a minute.
    assert time.monotonic() - start < 50


def test_a_file_of_an_earlier_run_raises_no_finding(open_project):
    source = """
        import os, torch, slow_library
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor
        if not os.path.exists("rows.pt"):
            torch.save(torch.ones(3, 4), "rows.pt")
        rows = distribute_tensor(torch.load("rows.pt"), init_device_mesh("cpu", (2,)), [Shard(0)])
        (rows.requires_grad_() * 2).sum().backward()
    """
    session = open_project({"train.py": source}, world_size=2)
    assert [each["code"] for each in session.diagnostics()] == ["uneven-shard"]
    session.replace("(3, 4)", "(slow_library.stop_unless_forked() or 4, 4)")
    session.wait_for_hover("rows =", "provisional")
    assert {hint["label"][-1] for hint in session.hints(0, 8)} == {"?"}
    time.sleep(1)
    assert all("stale" in each["message"] for each in session.diagnostics())
    session.replace("slow_library.stop_unless_forked() or ", "")
    wait_until(lambda: session.state() == "current" and not session.diagnostics())
    assert "?" not in {hint["label"][-1] for hint in session.hints(0, 8)}


def test_snapshots_are_few_and_die_with_the_server(session):
    for size in range(9, 13):
        session.replace(f"WIDTH = {size - 1}", f"WIDTH = {size}")
        session.wait_for_hover("inner =", f"{size}]")
    session.wait_until_current()
    # The server, the worker's two processes, and three snapshots.
    wait_until(lambda: len(family(session.server.pid)) <= 6)
    processes = family(session.server.pid)
    assert len(processes) > 3
    session.server.kill()
    assert all(map(has_ended, processes))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_random_edits_end_as_a_cold_run_does(
    tmp_path, tmp_path_factory, monkeypatch, session, seed
):
    def results(of):
        hovers = [of.hover(each) for each in ("inner =", "result =", "x = block", "product =")]
        return hovers, of.hints(0, of.text.count("\n")), of.diagnostics()

    def cold_results():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        with Session(tmp_path / "train.py", text=session.text) as cold:
            wait_until(lambda: cold.state() in ("current", "failed"))
            return results(cold)

    def wait_for_a_capture():
        wait_until(
            lambda: session.state() in ("current", "failed") and "capturing" in session.states
        )
        session.states.clear()

    generator = random.Random(seed)
    kinds = generator.sample([*PLACES, "data", "import"], len(PLACES) + 2)
    for number, kind in enumerate(kinds, start=2):
        session.states.clear()
        if kind == "data":
            (tmp_path / "rows.txt").write_text(str(number + 4))
            wait_for_a_capture()
        elif kind == "import":
            session.replace("import torch\n", f"import torch\nimport math as m{number}\n")
        else:
            change_number(session, PLACES[kind], number)
        # An edit that a snapshot can answer follows each, at once or after its capture.
        if generator.random() < 0.5:
            session.wait_for_hover("inner =", "f32")
        change_number(session, PLACES["body"], 20 + number)
        if number % 3 == 1:
            wait_for_a_capture()
            assert results(session) == cold_results()


@pytest.mark.parametrize("rounds", [5, pytest.param(40, marks=pytest.mark.slow)])
def test_fast_typing_ends_with_the_hover_of_the_last_text(session, rounds):
    generator, width = random.Random(rounds), 8
    change_number(session, PLACES["function that has run"], 25)
    for number in range(rounds):
        for _ in range(generator.randrange(1, 8)):
            kind = generator.choice(["global", "typo", "body", "body"])
            if kind == "typo":
                session.replace("return inner", "return = inner")
                time.sleep(generator.random() / 4)
                session.replace("return = inner", "return inner")
            else:
                width += kind == "global"
                size = width if kind == "global" else generator.randrange(2, 40)
                change_number(session, PLACES[kind], size)
            time.sleep(generator.random() ** 3 / 2)
        change_number(session, PLACES["body"], 50 + number)
        session.wait_for_hover("inner =", f"f32[1, {50 + number}, {width}]")
    session.wait_until_current()


def change_number(session, before, number):
    rest = session.text.partition(before)[2]
    session.replace(before + re.match(r"\d+", rest)[0], f"{before}{number}")
