import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 24, batch_first=True)
        self.fc = nn.Linear(24, 5)

    def forward(self, x):
        return self.fc(self.rnn(x)[0][:, -1])


def reduce_gradients(parameters, bucket_size=3):
    grads = [p.grad for p in parameters]
    in_flight = []
    for i in range(0, len(grads), bucket_size):
        bucket = grads[i : i + bucket_size]
        buffer = _flatten_dense_tensors(bucket) / dist.get_world_size()
        future = dist.all_reduce(buffer, async_op=True).get_future()
        in_flight.append((future, buffer, bucket))
    for future, buffer, bucket in in_flight:
        future.wait()
        for grad, reduced in zip(bucket, _unflatten_dense_tensors(buffer, bucket)):
            grad.copy_(reduced)


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
dataset = TensorDataset(torch.randn(32, 7, 6), torch.randint(5, (32,)))
loader = DataLoader(dataset, batch_size=8 // world_size, sampler=DistributedSampler(dataset))
for sequences, labels in loader:
    model.zero_grad()
    F.cross_entropy(model(sequences), labels).backward()
    reduce_gradients(model.parameters())
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
