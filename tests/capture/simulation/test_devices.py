"""What the trace says of devices and streams. tests/e2e/rules/programs/gpu_*.py ask the tensors."""

import pytest

pytestmark = pytest.mark.compat


def test_storages_say_where_they_are_and_a_move_is_an_op(record):
    trace = record("""
        dataset = torch.zeros(1024, 1024)
        batch = dataset[:8].cuda()
        copied = batch.cpu()
        constant = torch.tensor([1.0], device="cuda")
        """)
    trace.assert_finished()
    places = {name: trace.is_on_host(name) for name in ("dataset", "batch", "copied", "constant")}
    assert places == {"dataset": True, "batch": False, "copied": True, "constant": False}
    moves = [op.source for op in trace.ops() if op.name == "aten._to_copy.default"]
    assert moves == ["dataset[:8].cuda()", "batch.cpu()"]


def test_an_op_and_its_backward_run_on_the_stream_that_was_current(record):
    trace = record("""
        x = torch.ones(4, device="cuda", requires_grad=True)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin()
            done = side.record_event()
            x.detach().tan()
        done.wait()
        y.exp().sum().backward()
        torch.cuda.synchronize()
        """)
    trace.assert_finished()
    ops = trace.ops()
    streams = {
        (op.source, op.phase, op.stream) for op in ops if op.source in ("x.sin()", "y.exp()")
    }
    phases = ("forward", "backward")
    assert streams == {(s, p, n) for s, n in (("x.sin()", 1), ("y.exp()", 0)) for p in phases}
    first, second, last = trace.facts("stream_wait")
    assert [(w["waiter"], w["stream"]) for w in (first, second, last)] == [(1, 0), (0, 1), (-1, -1)]
    assert ops[second["until"] - 1].source == "x.sin()"
    assert ops[second["before"]].source == "y.exp()"


def test_fsdp_communicates_on_streams_of_its_own(record):
    trace = record("""
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(nn.Linear(8, 8), mesh=mesh)
        model(torch.ones(2, 8)).sum().backward()
        """)
    trace.assert_finished()
    streams = {op.collective["kind"]: op.stream for op in trace.ops() if op.collective}
    assert len({0, streams["all_gather"], streams["reduce_scatter"]}) == 3
    assert {op.stream for op in trace.ops() if "mm" in op.name} == {0}


def test_on_a_real_gpu_the_wrappers_get_the_device_in_use(record):
    """There is none here, so the wrappers' constructors only note what they are given."""
    trace = record("""
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        from torch.nn.parallel import DistributedDataParallel as DDP
        from shardlens.cuda.devices import Devices
        from shardlens.cuda.parallel_wrappers import place_parallel_wrappers
        from shardlens.patching.patches import Patches

        given, in_use = [], torch.device("cuda", 1)
        def note(self, module, device_ids=None, output_device=None, device_id=None):
            given.append((device_ids, output_device, device_id))
        DDP.__init__ = FSDP.__init__ = note
        torch.cuda.set_device = given.append
        place_parallel_wrappers(Patches(), Devices(lambda: 5, in_use, lambda: None))
        DDP(None, [5], output_device=5), DDP(None, device_ids=["cuda:5"]), DDP(None)
        FSDP(None, device_id=5), FSDP(None, device_id=torch.device("cuda")), FSDP(None)
        torch.cuda.set_device(device=5)
        assert given == [
            ([in_use], in_use, None), ([in_use], None, None), (None, None, None),
            (None, None, in_use), (None, None, in_use), (None, None, None), in_use,
        ], given
        """)
    trace.assert_finished()


def test_the_gpu_has_every_property_of_a_real_one(record):
    trace = record("""
        real = getattr(torch._C, "_CudaDeviceProperties", object)
        ours = torch.cuda.get_device_properties(0)
        assert [name for name in dir(real) if name[0] != "_" and not hasattr(ours, name)] == []
        assert 2 * ours.memory_clock_rate * 1e3 * ours.memory_bus_width / 8 > 3e12
        """)
    trace.assert_finished()


def test_a_pickled_tensor_keeps_its_device(record):
    trace = record("""
        sent = [torch.ones(n, device=device) for n in (4, 1 << 20) for device in ("cpu", "cuda")]
        gathered = [None] * 4
        dist.all_gather_object(gathered, sent)
        assert [each.is_cuda for each in gathered[0]] == [False, True, False, True]
        """)
    trace.assert_finished()


def test_compiled_code_gets_true_answers_without_a_break(record):
    source = """
        side, layer = torch.cuda.Stream(), nn.Linear(4, 4).cuda()
        @torch.compile
        def place(host, x):
            assert not host.is_cuda and (host + 1).device.type == "cpu" and not x.cpu().is_cuda
            assert host.cuda().is_cuda and host.to(x.device).is_cuda and (x * 2).is_cuda
            assert not x.is_cpu and host.is_cpu
            y = host.type_as(x) + host.to(x) + x.new_tensor([1.0]) + x.type(torch.float32)
            with torch.autocast("cuda", torch.bfloat16):
                y = layer(y)
                assert y.dtype == torch.bfloat16
            with torch.cuda.device(x.device), torch.cuda.stream(side):
                return y.float().cpu() + torch.tensor(1.0)
        place(torch.ones(4), torch.ones(4, device="cuda"))
    """
    trace = record(source, job="dynamo")
    trace.assert_finished()
    assert trace.facts("graph_break") + trace.facts("frame_skipped") == []
