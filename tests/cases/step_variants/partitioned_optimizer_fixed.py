import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector


class PartitionedSGD:
    def __init__(self, parameters, max_norm, **options):
        self.parameters, self.max_norm = list(parameters), max_norm
        self.world = dist.get_world_size()
        flat = parameters_to_vector(self.parameters).detach()
        assert flat.numel() % self.world == 0
        self.master = nn.Parameter(flat.view(self.world, -1)[dist.get_rank()].clone())
        self.inner = torch.optim.SGD([self.master], **options)

    @torch.no_grad()
    def step(self):
        flat = torch.cat([p.grad.reshape(-1) for p in self.parameters]) / self.world
        grad = torch.empty_like(self.master)
        dist.reduce_scatter_tensor(grad, flat)
        energy = grad.dot(grad)
        dist.all_reduce(energy)
        self.master.grad = grad * torch.clamp(self.max_norm / (energy.sqrt() + 1e-6), max=1.0)
        self.inner.step()
        dist.all_gather_into_tensor(flat, self.master.detach())
        for p, values in zip(self.parameters, flat.split([p.numel() for p in self.parameters])):
            p.copy_(values.view_as(p))
            p.grad = None


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 8, batch_first=True)
        self.next_value = nn.Linear(8, 4)

    def forward(self, history):
        return self.next_value(self.rnn(history)[0][:, -1])


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(19)
    model = Forecaster()
    optimizer = PartitionedSGD(model.parameters(), max_norm=0.2, lr=0.2, momentum=0.9)
    for _ in range(3):
        series = torch.randn(16, 6, 4).cumsum(1)[dist.get_rank() :: dist.get_world_size()]
        nn.functional.mse_loss(model(series[:, :-1]), series[:, -1]).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
