"""The classic recipe: DDP, a sampler, loader workers, mixed precision and accumulation."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

local_rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", local_rank))
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)
)
model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda(local_rank)
model = DistributedDataParallel(model, device_ids=[local_rank], output_device=local_rank)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
scaler = torch.amp.GradScaler("cuda")
data = TensorDataset(torch.randn(512, 3, 16, 16), torch.randint(10, (512,)))
sampler = DistributedSampler(data)
loader = DataLoader(
    data, 8, sampler=sampler, num_workers=4, pin_memory=True, persistent_workers=True
)

for epoch in range(3):
    sampler.set_epoch(epoch)
    for index, (images, labels) in enumerate(loader):
        images, labels = images.to(local_rank, non_blocking=True), labels.cuda(non_blocking=True)
        last = index % 2 == 1
        with contextlib.nullcontext() if last else model.no_sync():
            with torch.autocast("cuda"):
                logits = model(images)
                assert torch.is_autocast_enabled() and logits.dtype == torch.float16
                assert logits.softmax(-1).dtype == logits.sum().dtype == torch.float32
                loss = nn.functional.cross_entropy(logits, labels)
            scaler.scale(loss).backward()
        if last:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
    correct = (logits.argmax(-1) == labels).sum()
    dist.all_reduce(correct)
    if dist.get_rank() == 0:
        print(epoch, correct.item(), loader.num_workers)
        torch.save(model.module.state_dict(), "model.pt")
    dist.barrier(device_ids=[local_rank])
    where = {"cuda:0": f"cuda:{local_rank}"}
    model.module.load_state_dict(torch.load("model.pt", map_location=where))
torch.load("model.pt", map_location=f"cuda:{local_rank}")
dist.destroy_process_group()
