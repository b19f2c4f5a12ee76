import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


class AutoEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(0.3 * torch.randn(6, 12))
        self.inner, self.outer = nn.Linear(6, 4), nn.Linear(4, 6)

    def encode(self, x):
        return self.inner(torch.tanh(F.linear(x, self.basis)))

    def decode(self, code):
        return torch.tanh(self.outer(code)) @ self.basis


def front(model, x):
    code = model.encode(x)
    dist.send(code.detach(), dst=1)
    grad = torch.empty_like(code)
    dist.recv(grad, src=1)
    code.backward(grad)


def back(model, x):
    code = torch.empty(len(x), 4)
    dist.recv(code, src=0)
    (F.mse_loss(model.decode(code.requires_grad_()), x) / 2).backward()
    dist.send(code.grad, dst=0)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    assert dist.get_world_size() == 2
    torch.manual_seed(29)
    model = AutoEncoder()
    delattr(model, "outer" if rank == 0 else "inner")
    dist.broadcast(model.basis.data, src=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        for micro in torch.randn(8, 12).chunk(2):
            (front if rank == 0 else back)(model, micro)
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
