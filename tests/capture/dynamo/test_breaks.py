"""The `dynamo` job finds every break in one run."""

import pytest

pytestmark = pytest.mark.compat

MODEL = """
class Net(nn.Module):
    def forward(self, x):
        x = x.sin()
        print("here")
        if x.sum() > 0:
            x = x.cos()
        return x * 2
"""


@pytest.mark.parametrize(
    ("model", "compiled"),
    [
        ("Net()", False),
        ("torch.compile(Net())", True),
        ("torch.compile(Net(), fullgraph=True)", True),
    ],
)
def test_each_break_has_its_place_id_and_link(record, model, compiled):
    trace = record(f"{MODEL}{model}(torch.ones(4, requires_grad=True))", job="dynamo")
    trace.assert_finished()
    call, branch = trace.facts("graph_break")
    assert call["source"] == 'print("here")'
    assert "x.sum() > 0" in branch["source"]
    assert trace.stack_of(branch) == ["<module>", "Net.forward"]
    for found in (call, branch):
        assert found["compiled"] == compiled
        assert found["id"].startswith("GB") and found["id"].lower() in found["url"]
        assert found["reason"] and found["hints"]


def test_a_break_in_a_loop_names_the_frame_that_is_skipped(record):
    source = """
        @torch.compile
        def repeat(x):
            for _ in range(2):
                x = x.sin()
                print("again")
            return x
        repeat(torch.ones(4))
    """
    trace = record(source, job="dynamo")
    assert [fact["source"] for fact in trace.facts("graph_break")] == ['print("again")']
    assert [fact["function"] for fact in trace.facts("frame_skipped")] == ["repeat"]


def test_a_recompilation_names_its_guard(record):
    source = """
        weight = torch.ones(4, requires_grad=True)
        @torch.compile
        def scale(label):
            return weight.sum() * len(label)
        for label in ("a", "bb"):
            scale(label).backward()
    """
    trace = record(source, job="dynamo", steps=2)
    (again,) = trace.facts("recompile")
    assert again["function"] == "scale" and "label" in again["guards"][0]
    assert not trace.facts("graph_break")


def test_the_simulated_cuda_breaks_nothing(record):
    source = """
        @torch.compile
        def place(x):
            assert torch.cuda.is_available()
            assert x.is_cuda and x.device.type == "cuda" and x.device == x.sin().device
            x = x.to(x.device) + torch.arange(4, device=x.device) + x.new_ones(4, device=x.device)
            with torch.autocast(x.device.type, enabled=False):
                x = x + torch.as_tensor([1.0], device=x.device)
            assert torch.cuda.get_device_properties(0).major == 9
            assert torch.cuda.get_device_capability() >= (8, 0)
            x = x + torch.ones(4, device=torch.cuda.current_device())
            return x + torch.tensor(1.0, device=mesh.device_type).to(x.device)
        place(torch.ones(4, device="cuda"))
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    assert trace.facts("graph_break") + trace.facts("frame_skipped") == []


def test_a_backward_pass_at_the_engine_ends_the_step_and_adds_no_break(record):
    source = """
        class Model(nn.Linear):
            def forward(self, x):
                print("once")
                return super().forward(x)
        model = torch.compile(Model(4, 4).cuda())
        engine, called_back = torch.autograd.Variable._execution_engine, []
        for _ in range(20):
            loss = model(torch.ones(4, device="cuda")).sum()
            loss.register_hook(lambda _: engine.queue_callback(lambda: called_back.append(1)))
            engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
        assert called_back == [1]
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    assert [fact["source"] for fact in trace.facts("graph_break")] == ['print("once")']


def test_dynamo_knows_the_engine_for_what_it_is(record):
    source = """
        @torch.compile
        def later(x):
            torch.autograd.Variable._execution_engine.queue_callback(lambda: None)
            return x + 1
        loss = torch.ones(4, requires_grad=True).sum()
        loss.register_hook(later)
        loss.backward()
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    (found,) = trace.facts("graph_break")
    assert "_ImperativeEngine.queue_callback" in found["title"]


def test_an_op_that_only_the_cpus_autocast_casts_is_traced(record):
    source = """
        @torch.compile
        def loss(x):
            return nn.functional.cross_entropy(x @ x, x)
        with torch.autocast("cuda"):
            loss(torch.ones(4, 4, device="cuda"))
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    assert trace.facts("frame_skipped") == trace.facts("graph_break") == []


def test_the_search_goes_on_after_a_wait_for_the_gpu(record):
    source = """
        @torch.compile
        def timed(x):
            x = x.sin()
            torch.cuda.synchronize()
            print("later")
            return x.cos()
        timed(torch.ones(4, device="cuda"))
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    assert trace.facts("graph_break")[-1]["source"] == 'print("later")'


def test_a_function_whose_guards_fail_is_named(record):
    source = """
        def refuse(*args, **kwargs):
            raise AssertionError("no guards")
        torch._dynamo.convert_frame.CheckFunctionManager = refuse
        @torch.compile
        def double(x):
            return x * 2
        double(torch.ones(4))
    """
    (skipped,) = record(source, job="dynamo").facts("frame_skipped")
    assert (skipped["function"], skipped["reason"]) == ("double", "no guards")


def test_what_only_compiled_code_reads_of_the_environment_is_an_input(torch_worker, tmp_path):
    source = """
        import os, torch
        @torch.compile(fullgraph=True)
        def scale(x):
            x = x * int(os.environ.get("SCALE_OF_X", "2")) * len(os.environ["PATH"])
            return x * any(name.startswith("DEBUG_") for name in os.environ)
        scale(torch.ones(4))
    """
    outcome = torch_worker.run(tmp_path, source, job="dynamo")
    assert outcome.facts("graph_break") == []
    assert {"SCALE_OF_X", "PATH"} <= set(outcome.inputs["variables"])
    assert "all" in outcome.inputs["environment"]


def test_a_script_without_a_process_group_may_ask_about_its_gpu(torch_worker, tmp_path):
    source = """
        import torch
        @torch.compile
        def scale(x):
            return x * torch.cuda.get_device_properties(x.device).major
        scale(torch.ones(4, device="cuda"))
    """
    outcome = torch_worker.run(tmp_path, source, job="dynamo")
    outcome.assert_finished()
    assert outcome.facts("graph_break") + outcome.facts("frame_skipped") == []


def test_the_device_type_of_what_is_no_mesh_keeps_its_guard(record):
    source = """
        from types import SimpleNamespace
        @torch.compile
        def scale(x, settings):
            if settings.device_type == "cuda":
                print("on a GPU")
            return x * 2
        for name in ("cpu", "cuda"):
            scale(torch.ones(4), SimpleNamespace(device_type=name))
    """
    (found,) = record(source, job="dynamo").facts("graph_break")
    assert found["source"] == 'print("on a GPU")'
