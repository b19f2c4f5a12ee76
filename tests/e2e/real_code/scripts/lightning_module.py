"""Lightning's Trainer with a sanity check, under the strategy that the argument names."""

import sys

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def configure_model(self):
        if mesh := getattr(self, "device_mesh", None):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.model, mesh["tensor_parallel"], plan)
            fully_shard(self.model, mesh=mesh["data_parallel"])

    def training_step(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", F.mse_loss(self.model(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-3)


lightning.seed_everything(0)
gpus = torch.cuda.device_count()
strategies = {
    "ddp": lambda: "ddp",
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={nn.Linear}),
    "model_parallel": lambda: ModelParallelStrategy(
        data_parallel_size=max(gpus // 2, 1), tensor_parallel_size=min(gpus, 2)
    ),
}
data = TensorDataset(torch.randn(256, 16), torch.randn(256, 16))
trainer = lightning.Trainer(
    accelerator="cuda", strategy=strategies[sys.argv[1]](), max_epochs=3, logger=False
)
trainer.fit(Regression(), DataLoader(data, batch_size=4), DataLoader(data, batch_size=4))
