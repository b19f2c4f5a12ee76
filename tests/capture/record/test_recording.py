"""What a trace tells of expressions, gradients, collectives and endings."""

import pytest

pytestmark = pytest.mark.compat


def test_expressions_parameters_targets_and_containers_are_seen(record):
    trace = record("""
        def project(rows, weight):
            return rows @ weight, {"sum": rows.sum(0)}
        größe = distribute_tensor(torch.ones(8, 128), mesh, [Shard(0)])
        weight = distribute_tensor(torch.ones(128, 16), mesh, [Replicate()]).requires_grad_()
        product, extras = project(größe, weight)
        product.sum().backward()
    """)
    trace.assert_finished()
    assert trace.held("größe") == trace.held("rows") == {"f32[8, 128] S(0)"}
    assert trace.held("rows @ weight") == trace.held("product") == {"f32[8, 16] S(0)"}
    assert trace.held("extras['sum']") == {"f32[128] P(sum)"}
    assert trace.held("torch.ones(128, 16)") == {"f32[128, 16]"}
    assert trace.gradients_of("weight") == {"f32[128, 16] P(sum)"}


def test_a_backward_collective_stands_at_the_forward_expression(record):
    trace = record("""
        x = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)]).requires_grad_()
        whole = x.full_tensor(grad_placements=[Partial()])
        whole.sum().backward()
    """)
    call = "x.full_tensor(grad_placements=[Partial()])"
    assert trace.collectives() == [
        ("forward", "all_gather", 128, call),
        ("backward", "reduce_scatter", 128, call),
    ]


def test_phases_follow_the_step(record):
    trace = record("""
        layer = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        layer(torch.ones(2, 4, device="cuda")).tanh().sum().backward()
        optimizer.step()
    """)
    phases = {op.name: op.phase for op in trace.ops()}
    assert phases["aten.uniform_.default"] == "setup"
    assert phases["aten.tanh.default"] == "forward"
    assert phases["aten.tanh_backward.default"] == "backward"
    assert phases["aten._foreach_add_.List"] == "optimizer"


def test_an_exception_keeps_what_came_before_it(record):
    trace = record("""
        x = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)])
        doubled = x * 2
        doubled + torch.ones(8, 4)
    """)
    (error,) = trace.facts("exception")
    assert trace.ending == "raised"
    assert error["source"] == "doubled + torch.ones(8, 4)"
    assert trace.ops()[error["op"]].inputs == ["f32[8, 4] S(0)", "f32[8, 4]"]
    assert trace.held("doubled") == {"f32[8, 4] S(0)"}


def test_an_unsaved_buffer_takes_the_place_of_an_imported_file(record, tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 4\n")
    source = """
        from sizes import WIDTH
        x = torch.ones(WIDTH)
    """
    trace = record(source, buffers={str(tmp_path / "sizes.py"): "WIDTH = 6\n"})
    assert trace.held("x") == {"f32[6]"}


def test_a_file_too_deeply_nested_to_instrument_still_runs(record):
    trace = record("x = torch.ones(2)\ntotal = " + " + ".join(["x"] * 600))
    trace.assert_finished()
    assert sum(op.name == "aten.add.Tensor" for op in trace.ops()) == 599


def test_what_follows_the_training_loop_is_no_part_of_a_step(record):
    trace = record("""
        weight = distribute_tensor(torch.ones(8), mesh, [Shard(0)]).requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(10):
            weight.sum().backward()
            optimizer.step()
            dist.barrier()
        torch.save(weight.detach().full_tensor(), "weight.pt")
    """)
    phases = {op.collective["kind"]: op.phase for op in trace.ops() if op.collective}
    assert (phases["barrier"], phases["all_gather"]) == ("optimizer", "setup")


def test_the_differentiable_gather_has_the_backward_of_nccl(record):
    trace = record("""
        from torch.distributed.nn.functional import all_gather
        torch.cat(all_gather(torch.ones(4, device="cuda", requires_grad=True))).sum().backward()
    """)
    assert [row[:2] for row in trace.collectives()] == [
        ("forward", "all_gather"),
        ("backward", "reduce_scatter"),
    ]


@pytest.mark.parametrize("width", [8, 512])
def test_fsdp_keeps_its_parameters_gathered_at_any_size(record, width):
    trace = record(f"""
        from torch.distributed.fsdp import FullyShardedDataParallel
        model = FullyShardedDataParallel(nn.Linear({width}, {width}), device_id=0)
        model(torch.ones(2, {width}, device="cuda")).sum().backward()
    """)
    assert [row[1] for row in trace.collectives()] == ["all_gather", "reduce_scatter"]


@pytest.mark.parametrize("width", [8, 1024])
def test_a_collective_within_a_custom_op_is_seen(record, width):
    trace = record(f"""
        def total(x):
            dist.all_reduce(x)
            return x
        @torch.library.custom_op("demo::summed", mutates_args=())
        def summed(x: torch.Tensor) -> torch.Tensor:
            return total(x.clone())
        @torch.library.custom_op("demo::copied", mutates_args=())
        def copied(x: torch.Tensor) -> torch.Tensor:
            return torch.empty(x.shape, device=x.device).copy_(x)
        copied.register_fake(lambda x: torch.empty_like(x))
        summed(copied(torch.ones({width}, {width}, device="cuda")))
    """)
    trace.assert_finished()
    assert trace.collectives() == [("forward", "all_reduce", 4 * width**2, "dist.all_reduce(x)")]
    assert "demo.copied.default" in {op.name for op in trace.ops()}


def test_a_closure_holds_the_forward_and_the_backward_pass(record):
    trace = record("""
        layer = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        optimizer.step(lambda: layer(torch.ones(2, 4, device="cuda")).tanh().sum().backward())
    """)
    phases = {op.name: op.phase for op in trace.ops()}
    assert phases["aten.tanh.default"] == "forward"
    assert phases["aten._foreach_add_.List"] == "optimizer"


def test_a_loop_that_cannot_be_left_ends_before_its_next_forward_pass(record):
    trace = record("""
        layer = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        def train(_):
            layer(torch.ones(2, 4, device="cuda")).sum().backward()
            optimizer.step()
        list(map(train, range(10)))
    """)
    assert trace.ending == "stopped"
    assert sum(op.name == "aten.addmm.default" for op in trace.ops()) == 1


def test_optimizers_that_step_within_the_backward_pass_make_one_step(record):
    trace = record("""
        layer = nn.Linear(4, 4).cuda()
        optimizers = {each: torch.optim.SGD([each], lr=0.1) for each in layer.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(lambda done: optimizers[done].step())
        for _ in range(10):
            layer(torch.ones(2, 4, device="cuda")).sum().backward()
    """)
    trace.assert_finished()
    assert trace.records.count(["mark", "step"]) == 1


def test_the_ops_of_a_graph_that_the_script_traced_keep_their_lines(record):
    source = """
        def forward(x):
            return x.sin()
        tracer = torch.fx.Tracer()
        tracer.record_stack_traces = True
        graph = torch.fx.GraphModule({}, tracer.trace(forward))
        graph(torch.ones(4, requires_grad=True))
    """
    trace = record(source)
    trace.assert_finished()
    (op,) = (op for op in trace.ops() if op.name.startswith("aten.sin"))
    assert "return x.sin()" in op.source


def test_an_error_that_hides_another_names_it(record):
    trace = record("raise RuntimeError('stage 2 failed\\nat step 1') from ValueError('no data')")
    (raised,) = trace.facts("exception")
    assert raised["message"] == "stage 2 failed\ncaused by ValueError: no data\nat step 1"


@pytest.mark.parametrize(
    "arguments",
    [
        "(loss,), (one,), False, False, (), allow_unreachable=True, accumulate_grad=True",
        "(loss,), (one,), False, False, (), True, True",
        "tensors=(loss,), grad_tensors=(one,), keep_graph=False, create_graph=False, inputs=(),"
        " allow_unreachable=True, accumulate_grad=True",
    ],
)
def test_a_backward_pass_that_starts_at_the_engine_is_seen(record, arguments):
    trace = record(f"""
        engine = torch.autograd.Variable._execution_engine
        layer = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        called_back = []
        for _ in range(20):
            hidden = layer(torch.ones(2, 4, device="cuda"))
            hidden.register_hook(lambda _: engine.queue_callback(lambda: called_back.append(1)))
            loss = hidden.tanh().sum()
            one = torch.ones_like(loss)
            engine.run_backward({arguments})
            optimizer.step()
        assert called_back == [1]
    """)
    trace.assert_finished()
    (backward,) = [op for op in trace.ops() if op.name == "aten.tanh_backward.default"]
    assert (backward.phase, backward.source) == ("backward", "hidden.tanh()")
    assert trace.gradients_of("hidden") == {"f32[2, 4]"}
    assert [fact["iterations"] for fact in trace.facts("loop_left")] == [1]


def test_a_generator_has_the_callers_that_resume_it(record):
    trace = record("""
        def saves():
            while True:
                yield torch.save(torch.ones(2), "file")
        def first(): next(running)
        def second(): next(running)
        running = saves()
        first(), second(), first()
    """)
    callers = [trace.stack_of(fact)[1] for fact in trace.facts("saved_alone")]
    assert callers == ["first", "second", "first"]


@pytest.mark.parametrize("convert", ["script(layer)", "trace(layer, torch.ones(2))"])
def test_a_torchscript_module_is_recorded(record, convert):
    trace = record(f"""
        layer = nn.Linear(2, 3)
        out = nn.Sequential(torch.jit.{convert})(torch.ones(2))
        out.sum().backward()
    """)
    trace.assert_finished()
    assert trace.held("out") == {"f32[3]"}


def test_a_tensor_is_seen_in_a_mapping_that_had_none(record):
    trace = record("""
        for mask in (None, 1, torch.ones(3)):
            batch = {"length": 3, "mask": mask}
    """)
    assert [text for text, _ in trace.sightings() if "batch" in text] == ["batch['mask']"]


def test_a_value_of_an_unhashable_type_is_passed_over(record):
    trace = record("""
        class Kind(type):
            __hash__ = None
        class Option(metaclass=Kind): ...
        option = Option()
        batch = {"option": option, "mask": torch.ones(3)}
    """)
    trace.assert_finished()
    assert [text for text, _ in trace.sightings() if "batch" in text] == ["batch['mask']"]
