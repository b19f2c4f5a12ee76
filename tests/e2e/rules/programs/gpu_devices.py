import copy
import io
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

local = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local)
dist.init_process_group("nccl")
torch.manual_seed(0)
gpu, cpu = torch.device("cuda", local), torch.device("cpu")
host, x = torch.ones(4, 4), torch.ones(4, 4, device="cuda")


def on(device, *tensors):
    for position, each in enumerate(tensors):
        assert each.device == device, (position, each.device)
        assert (each.is_cuda, each.is_cpu) == (device != cpu, device == cpu)
        assert each.get_device() == (-1 if device == cpu else device.index)


# %% answers
array = np.ones(4, dtype=np.float32)
on(cpu, host, host[0], host + 1, x.cpu(), x.to("cpu"), x.to(host), x.type_as(host), host.new(2))
on(cpu, torch.tensor([1]), torch.from_numpy(array), torch.LongTensor([1]), torch.arange(3))
on(cpu, torch.zeros_like(x, device="cpu"), x.new_ones(2, device=cpu), x.type(torch.FloatTensor))
on(
    cpu,
    torch.Tensor(3, 4),
    torch.Tensor([1.0]),
    F.one_hot(torch.arange(3)),
    host[[0, 1]],
    torch.where(host > 0, 1.0, host),
)
on(cpu, copy.deepcopy(host), torch.tensor([x[0, 0], x[0, 1]]), torch.as_tensor(x, device="cpu"))
on(gpu, x, x.t(), host.cuda(), host.to(local), host.to(x), host.type_as(x), host.to(device=gpu))
on(gpu, x.new(2), x.new([1.0]), x.new_zeros(2), x.new_tensor([1]), torch.ones_like(x), x.half())
on(gpu, torch.tensor([1], device=local), torch.as_tensor(array, device="cuda"), torch.as_tensor(x))
on(gpu, host.type(torch.cuda.FloatTensor), torch.cuda.LongTensor([1]), copy.deepcopy(x))
on(gpu, torch.empty_like(host, device=x.device), F.one_hot(x.long()), x[[0, 1]], x.max(0).indices)
assert (x.type(), host.type()) == ("torch.cuda.FloatTensor", "torch.FloatTensor")
assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(host, torch.cuda.FloatTensor)
assert x.cuda() is x and x.to(x) is x and host.cpu() is host and "cuda:" in repr(x)
x.cpu().zero_(), host.cuda().zero_(), torch.as_tensor(array, device=gpu).zero_()
assert x.sum() == host.sum() == 16 and array.sum() == 4
assert x.cpu().numpy().sum() == x.numpy(force=True).sum() == 16
with torch.inference_mode():
    on(gpu, host.to("cuda"), host.to(gpu, torch.float16), x.float().softmax(0))
    on(cpu, x.cpu(), x.to(host))
with torch.device("cuda"):
    on(gpu, torch.ones(2), torch.tensor([1]), nn.Linear(2, 2).weight)
    on(cpu, torch.ones(2, device="cpu"), torch.tensor([1], device="cpu"), x.cpu(), host.float())
    assert torch.get_default_device() == gpu
assert torch.get_default_device() == cpu
other = torch.device("cuda", 1 - local)
with torch.cuda.device(other):
    on(other, host.cuda(), torch.ones(2, device="cuda"), x.to(other))
assert torch.cuda.current_device() == local

pinned = host.pin_memory()
assert pinned.is_pinned() and pinned[0].is_pinned() and pinned.pin_memory() is pinned
assert not any(t.is_pinned() for t in (host, x, pinned + 1, pinned.cuda(), x.cpu()))
assert torch.empty(2, pin_memory=True).is_pinned() and x.to("cpu", non_blocking=True).is_pinned()
for pins in (False, True):
    (batch,) = next(iter(torch.utils.data.DataLoader([(host,)], pin_memory=pins, num_workers=1)))
    assert batch.is_pinned() == pins
    on(gpu, batch.to(gpu, non_blocking=True))

torch.save({"gpu": x, "host": host}, file := io.BytesIO())
for location, *wanted in (
    (None, gpu, cpu),
    ("cpu", cpu, cpu),
    (gpu, gpu, gpu),
    (lambda storage, _: storage, cpu, cpu),
    (lambda storage, _: storage.cuda(local), gpu, gpu),
):
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    assert [tensor.device for tensor in loaded.values()] == wanted, location

model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
on(cpu, *model.state_dict().values())
on(gpu, *model.to(gpu).state_dict().values(), *copy.deepcopy(model).parameters())
on(cpu, *copy.deepcopy(model).cpu().parameters(), *copy.deepcopy(model).to(host).parameters())
on(gpu, nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight)
optimizer = torch.optim.Adam(model.parameters())
kept_on_host = torch.ones(4, requires_grad=True)
(model(x) * kept_on_host.cuda()).sum().backward()
nn.utils.clip_grad_norm_([*model.parameters(), kept_on_host], 1.0)
optimizer.step()
state = optimizer.state[model[0].weight]
on(gpu, model[0].weight.grad, state["exp_avg"])
on(cpu, kept_on_host.grad, state["step"])

# %% mixes_that_cuda_takes ranks=1
indices = torch.tensor([0, 2])
on(gpu, x * torch.tensor(2.0), torch.tensor(2.0) * x, x[indices], x[host > 0], x[indices, indices])
on(gpu, x.clone().copy_(host), torch.where(x > 0, torch.tensor(1.0), x))
on(cpu, host.clone().copy_(x), host.clone().fill_(x[0, 0]), host[x[0, 0].long()])
x[indices], x[0], host[0], host[1, 1] = 0.0, host[0], x[0], x[1, 1]
x[indices] = x[:2] * 2
sequences = torch.randn(3, 2, 4, device=gpu, requires_grad=True)
packed = nn.utils.rnn.pack_padded_sequence(sequences, torch.tensor([2, 3]), enforce_sorted=False)
padded, lengths = nn.utils.rnn.pad_packed_sequence(nn.LSTM(4, 4).cuda()(packed)[0])
assert lengths.numpy().tolist() == [2, 3]
labels = torch.ones(2, 1, dtype=torch.long)
loss = F.ctc_loss(padded.log_softmax(2), labels, torch.tensor([2, 3]), torch.tensor([1, 1]))
temperature = nn.Parameter(torch.tensor(2.0))
(loss * temperature).backward()
torch.optim.Adam([temperature, sequences]).step()
on(gpu, nn.DataParallel(nn.Linear(4, 4).cuda())(host))
torch.testing.assert_close(x.cpu(), x, check_device=False)

# %% sharded
from torch.distributed import fsdp, tensor
from torch.distributed.device_mesh import init_device_mesh

mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("dp",))
sharded = tensor.distribute_tensor(host, mesh, [tensor.Shard(0)])
on(gpu, sharded, sharded.to_local(), sharded.full_tensor(), tensor.ones(4, device_mesh=mesh))
on(gpu, tensor.DTensor.from_local(host, mesh).to_local(), sharded.cpu().cuda().to_local())
on(cpu, sharded.cpu().to_local(), torch.zeros_like(sharded, device="cpu").to_local())
assert mesh["dp"].device_type == "cuda"
for wrap, device in (
    (lambda model: nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[local]), gpu),
    (lambda model: fsdp.fully_shard(model, mesh=mesh), gpu),
    (lambda model: fsdp.fully_shard(model, offload_policy=fsdp.CPUOffloadPolicy()), cpu),
    (lambda model: fsdp.FullyShardedDataParallel(model, device_id=local), gpu),
    (
        lambda model: fsdp.FullyShardedDataParallel(
            model, device_id=local, cpu_offload=fsdp.CPUOffload(True)
        ),
        cpu,
    ),
):
    model = wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    on(gpu, output := model(host))
    output.sum().backward()
    optimizer.step()
    on(device, *model.parameters(), *(parameter.grad for parameter in model.parameters()))

# %% autocast ranks=1
with torch.autocast("cuda", torch.bfloat16):
    assert ((x @ x).dtype, (host @ host).dtype) == (torch.bfloat16, torch.float32)
    assert (x.half().sum().dtype, host.half().sum().dtype) == (torch.float32, torch.float16)
    with torch.autocast("cpu", enabled=False):
        assert (x @ x).dtype == torch.bfloat16
    with torch.autocast(x.device.type, enabled=False):
        assert (x @ x).dtype == torch.float32
    for kind in (nn.RNN, nn.GRU, nn.LSTM):
        assert kind(4, 4).cuda()(x)[0].element_size() == 2
        assert kind(4, 4)(host)[0].dtype == torch.float32
with torch.autocast("cpu"):
    assert ((x @ x).dtype, (host @ host).dtype) == (torch.float32, torch.bfloat16)
    with torch.autocast("cuda"):
        assert ((x @ x).dtype, (host @ host).dtype) == (torch.float16, torch.bfloat16)
assert (x @ x).dtype == (host @ host).dtype == torch.float32

# %% refusals ranks=1
from torch.nn.attention import SDPBackend, sdpa_kernel

indices, on_gpu = torch.tensor([0, 2]), torch.Generator("cuda")
q = torch.ones(2, 4, 8, 16, device=gpu, dtype=torch.bfloat16)
mask = torch.ones(8, 8, dtype=torch.bool, device=gpu)
attend = F.scaled_dot_product_attention
for text, calls in {
    "same device": (
        lambda: x + host,
        lambda: host * x[0, 0],
        lambda: torch.tensor(0.0).add_(x.sum()),
        lambda: x @ host,
        lambda: torch.cat([x, host]),
        lambda: nn.Linear(4, 4)(x),
        lambda: nn.LayerNorm(4)(x),
        lambda: nn.Embedding(4, 4).cuda()(indices),
        lambda: F.cross_entropy(x, torch.arange(4)),
        lambda: x.masked_fill(host > 0, 0),
        lambda: x.index_select(0, indices),
        lambda: x.index_put((indices,), host[:2]),
        lambda: host[indices.cuda()],
        lambda: x + x.to("cuda:1"),
        lambda: torch.ones(512, 512) + torch.ones(512, 512, device=gpu),
        lambda: attend(q, q, q, mask.cpu()),
    ),
    "to numpy": (x.numpy, lambda: np.asarray(x)),
    "can be pinned": (x.pin_memory, lambda: torch.ones(2, device=gpu, pin_memory=True)),
    "for generator but found 'cpu'": (lambda: x.normal_(generator=torch.Generator()),),
    "for generator but found 'cuda'": (lambda: torch.randperm(4, generator=on_gpu),),
    "Expected a cuda device": (lambda: torch.cuda.set_device("cpu"),),
    "unexpected keyword": (lambda: torch.cuda.synchronize(gpu=0),),
    "attn_mask dtype": (lambda: attend(q, q, q, mask.long()), lambda: attend(q, q, q, mask.half())),
    "cannot be broadcast": (lambda: attend(q, q, q, mask[:7]),),
    "is_causal": (lambda: sdpa_kernel(SDPBackend.MATH)(attend)(q, q, q, mask, is_causal=True),),
    "must match": (lambda: attend(q, q[:, :2], q[:, :2]),),
    "must divide": (lambda: attend(q, q[:, :3], q[:, :3], enable_gqa=True),),
    "same head dimension": (lambda: attend(q, q[..., :8], q),),
    "same sequence length": (lambda: attend(q, q, q[:, :, :4]),),
    "2 dimensional": (lambda: attend(*[q[0, 0, 0]] * 3),),
    "between 0 and 1": (lambda: attend(q, q, q, dropout_p=1.5),),
}.items():
    for position, call in enumerate(calls):
        try:
            call()
        except (RuntimeError, TypeError, ValueError) as error:
            assert text in str(error), (text, position, error)
        else:
            raise AssertionError((text, position))
assert attend(q, q[:, :2], q[:, :2], mask, enable_gqa=True).shape == q.shape
assert attend(q, q[:, :1], q[:, :1], mask[:1]).shape == q.shape

# %% batch_left_on_the_host
nn.Linear(4, 4).cuda()(host)  # expect: runtime-error "same device"

# %% functions_take_their_keywords ranks=1
import inspect

stream = torch.cuda.Stream(device=gpu, priority=-1)
values = {
    **dict.fromkeys(("device", "device_index", "peer_device"), local),
    **{"seed": 1, "fraction": 0.5, "debug_mode": 0, "value": True, "data_ptr": 0},
    **{"new_state": torch.cuda.get_rng_state(), "new_states": torch.cuda.get_rng_state_all()},
    **{"stream": stream, "pool": torch.cuda.MemPool(), "callables": abs, "sample_args": (x,)},
}
# These hand out the driver's own objects, or take them.
native = "cudart check_error current_blas_handle current_solver_handle change_current_allocator"
native += " caching_allocator_alloc caching_allocator_delete export_dot export_graph_data"
called = 0
for api in (torch.cuda, torch.accelerator):
    for name in sorted(set(api.__all__) - set(native.split())):
        if inspect.isfunction(function := getattr(api, name)) and name != "graph":
            parameters = inspect.signature(function).parameters.values()
            given = [(p, values.get(p.name, p.default)) for p in parameters]
            args = [value for p, value in given if p.kind == p.POSITIONAL_ONLY]
            function(*args, **{p.name: value for p, value in given[len(args) :]})
            called += 1
assert called > 80, called
assert torch.cuda.current_stream(device=gpu) == stream != torch.cuda.default_stream(device=gpu)
with torch.cuda.stream(stream=torch.cuda.default_stream()), torch.cuda.device(device=gpu):
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
start.record(stream=stream), stream.record_event(event=end), stream.wait_event(event=start)
stream.wait_stream(stream=torch.cuda.default_stream()), start.elapsed_time(end_event=end)
with torch.cuda.graph(cuda_graph=torch.cuda.CUDAGraph()), torch.cuda.nvtx.range(msg="step"):
    host.cuda(device=gpu, non_blocking=True, memory_format=torch.contiguous_format)
with torch.cuda.device_of(obj=x), torch.accelerator.device_index(local):
    assert torch.get_device_module() is torch.cuda
