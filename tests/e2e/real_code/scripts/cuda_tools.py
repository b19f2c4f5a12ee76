"""Streams, events, generators, graphs, the profiler and branches on the device."""

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for _ in range(worker.id, 1000, worker.num_workers):
            yield torch.randn(16)


class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        return gradient * 2


accelerator = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(accelerator))
device = torch.device(accelerator.type, dist.get_rank() % torch.accelerator.device_count())
torch.get_device_module(device).set_device(device)
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
print(torch.cuda.get_device_name(), torch.cuda.nccl.version(), torch.backends.cudnn.enabled)
model = torch.nn.Linear(16, 16, device=device)
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
generator = torch.Generator(device=device).manual_seed(1)
noise = torch.randn(4, 16, device=device, generator=generator)
assert noise.is_cuda and noise.device == device and noise.get_device() == device.index
assert noise.type(torch.cuda.HalfTensor).dtype == torch.float16
assert torch.cuda.FloatTensor([1.0, 2.0]).shape == (2,)
with torch.random.fork_rng(devices=[device]):
    torch.rand(1, device=device)

side, other = torch.cuda.Stream(priority=-1), torch.Stream(device)
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
    for batch in DataLoader(Stream(), batch_size=4, num_workers=2, prefetch_factor=4):
        start.record()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
            batch = batch.pin_memory().to(device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        other.wait_stream(side)
        batch.record_stream(side)
        with torch.autocast(device.type, dtype=torch.bfloat16):
            output = Double.apply(model(batch + noise))
        assert output.dtype == torch.float32
        output.sum().backward()
        works = [
            dist.all_reduce(p.grad, dist.ReduceOp.AVG, async_op=True) for p in model.parameters()
        ]
        for work in works:
            work.wait()
        optimizer.step()
        end.record()
        end.synchronize()
        print(4 / start.elapsed_time(end), torch.cuda.max_memory_allocated())
        profiler.step()
print(profiler.key_averages().table(sort_by="cuda_time_total", row_limit=1))
profiler.export_chrome_trace("trace.json")

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), torch.no_grad():
    result = model(noise)
graph.replay()
dist.destroy_process_group()
