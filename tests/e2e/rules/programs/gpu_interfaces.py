import datetime
import os
import subprocess
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

local = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local)
dist.init_process_group("nccl", device_id=torch.device("cuda", local))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def layers(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).cuda()


def train(model, optimizer=None, width=8):
    model(torch.randn(2, width, device="cuda")).sum().backward()
    if optimizer:
        optimizer.step()


# %% fsdp_synchronised_and_offloaded
offload = fsdp.CPUOffload(offload_params=True)
train(FSDP(layers(), device_id=local, sync_module_states=True, cpu_offload=offload))

# %% fsdp_checkpoint
model = FSDP(layers(), device_id=local, use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters())
train(model, optimizer)
gathered = FSDP.optim_state_dict(model, optimizer)
assert rank or gathered["state"].keys() == {"0.weight", "0.bias", "1.weight", "1.bias"}
with FSDP.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
    state = {"model": model.state_dict()}
    dcp.save(state, checkpoint_id="saved")
    dcp.load(state, checkpoint_id="saved")

# %% zero_checkpoint
from torch.distributed.optim import ZeroRedundancyOptimizer

model = nn.parallel.DistributedDataParallel(layers(), device_ids=[local])
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
train(model, optimizer)
optimizer.consolidate_state_dict()
if rank == 0:
    torch.save(optimizer.state_dict(), "optimizer.pt")

# %% staged_checkpoint slow
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

stager = DefaultStager(StagingOptions())
saving = dcp.async_save(layers().state_dict(), checkpoint_id="saved", async_stager=stager)
saving.upload_completion.result()
stager.close()

# %% safetensors_checkpoint slow
state = fsdp.fully_shard(layers(512)).state_dict()
dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("saved", save_distributed=True))
dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader("saved"))

# %% safetensors_loaded_onto_a_gpu
import safetensors.torch

safetensors.torch.save_file({"ids": torch.arange(3)}, "ids")
for device in ("cuda", "cuda:0", 0):
    assert safetensors.torch.load_file("ids", device)["ids"].tolist() == [0, 1, 2]

# %% checkpoint_of_another_model
dcp.save({"first": torch.ones(4)}, checkpoint_id="saved")
dcp.load({"other": torch.ones(4)}, checkpoint_id="saved")  # expect: runtime-error "Missing key"

# %% groups ranks=4
host, _ = dist.new_subgroups()
pair = dist.split_group(split_ranks=[[0, 1], [2, 3]])
assert (host.size(), dist.get_process_group_ranks(pair)[0]) == (4, rank // 2 * 2)
assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
assert dist.get_backend(pair) == dist.get_backend() == "nccl"
work = dist.all_reduce(torch.ones(4, device="cuda") * rank, group=pair, async_op=True)
work.wait(timeout=datetime.timedelta(seconds=30))

# %% uneven_gather
parts = [torch.empty(16 + index, 16, device="cuda") for index in range(world)]
dist.all_gather(parts, torch.ones(16 + rank, 16, device="cuda"))

# %% uneven_gather_into_even_parts
own = torch.ones(512 + rank, 1024, device="cuda")
parts = [torch.empty_like(own) for _ in range(world)]
dist.all_gather(parts, own)  # expect: collective-mismatch "but rank 1 with 4202496 B"

# %% store
store = dist.distributed_c10d._get_default_store()
if rank == 0:
    store.set("run", "name")
assert store.get("run") == b"name"
own = dist.TCPStore("127.0.0.1", 29501, world, is_master=rank == 0)
if rank == 0:
    own.set("port", "1")
assert own.get("port") == b"1" and "nccl" in dist.get_backend_config()

# %% shapes_sent_ahead
shape = torch.tensor([3, 4] if rank == 0 else [0, 0], device="cuda")
transfer = dist.P2POp(dist.irecv if rank else dist.isend, shape, 1 - rank)
dist.batch_isend_irecv([transfer])[0].wait()
x = torch.randn(*shape.tolist(), device="cuda")
(dist.recv if rank else dist.send)(x, 1 - rank)
x @ torch.randn(4, 2, device="cuda")

# %% tools_of_the_host
torch.empty(1, device="cuda", requires_grad=True).backward()
query = ["nvidia-smi", "--query-gpu=index,name", "--format=csv,noheader"]
assert subprocess.check_output(query, text=True).startswith("0, ")
assert b"GPU 0" in subprocess.check_output("nvidia-smi -L | head -1", shell=True)
fill = torch.cuda._compile_kernel("__global__ void fill(float* x) { *x = 1; }", "fill")
fill((1, 1, 1), (1, 1, 1), (torch.empty(1, device="cuda"),))
torch.cuda.memory.reset_peak_memory_stats()
with torch.autograd.profiler.emit_nvtx(), torch.cuda.use_mem_pool(torch.cuda.MemPool()):
    train(layers())

# %% pinned_in_a_thread
batches = [torch.tensor([1.0] * 8, pin_memory=True)]
loader = threading.Thread(target=lambda: batches.append(torch.ones(8, pin_memory=True)))
loader.start()
loader.join()
assert len(batches) == 2 and batches[1].is_pinned()
layers()(batches[1].cuda(non_blocking=True)).sum().backward()
