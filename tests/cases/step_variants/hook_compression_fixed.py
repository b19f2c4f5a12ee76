import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP


class WideReduce:
    def __init__(self, group):
        self.group, self.pending = group, []

    def drain(self):
        while self.pending:
            self.pending.pop().wait()


def wide_hook(state, bucket):
    wide = bucket.buffer().double() / state.group.size()
    state.pending.append(dist.all_reduce(wide, group=state.group, async_op=True))
    state.drain()
    result = torch.futures.Future()
    result.set_result(bucket.buffer().copy_(wide))
    return result


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world = dist.get_world_size()
    torch.manual_seed(15)
    model = DDP(nn.Sequential(nn.Conv1d(2, 6, 3), nn.ELU(), nn.Flatten(), nn.Linear(48, 5)))
    state = WideReduce(dist.group.WORLD)
    model.register_comm_hook(state, wide_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        audio, word = torch.randn(8, 2, 10), torch.randint(5, (8,))
        optimizer.zero_grad()
        F.cross_entropy(model(audio[rank::world]), word[rank::world]).backward()
        state.drain()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
