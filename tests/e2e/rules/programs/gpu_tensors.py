import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

dist.init_process_group("nccl")
torch.manual_seed(0)


def randn(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


# %% masked_loss ranks=1
logits = randn(8, 2048, 32000, requires_grad=True)
labels = torch.randint(32000, (8, 2048), device="cuda")
mask = labels % 7 == 0
assert logits[mask].shape == (int(mask.sum()), 32000)
assert logits.masked_select(mask[..., None]).shape == (int(mask.sum()) * 32000,)
F.cross_entropy(logits[mask], labels[mask]).backward()

# %% mask_of_another_shape ranks=1
mask = torch.ones(8, 2047, dtype=torch.bool, device="cuda")
randn(8, 2048, 32000)[mask]  # expect: runtime-error "does not match"


# %% missing_dimension ranks=1 slow
randn(2048, 2048).sum(2)  # expect: runtime-error "Dimension out of range"


# %% subclasses ranks=1
class Scaled(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*[a.inner if isinstance(a, Scaled) else a for a in args], **(kwargs or {}))
        return Scaled(result) if op is torch.ops.aten.detach.default else result


class Tagged(torch.Tensor):
    pass


(Tagged(randn(8, 8)).as_subclass(torch.Tensor) @ nn.Parameter(Scaled(randn(8, 8)))).sum().backward()

# %% lazy_jagged_and_sparse ranks=1
nn.LazyLinear(3).cuda()(randn(2, 4)).sum().backward()
offsets = torch.tensor([0, 3, 8], device="cuda")
jagged = torch.nested.nested_tensor_from_jagged(randn(8, 16, requires_grad=True), offsets)
(jagged * 2).values().sum().backward()
table = nn.Embedding(512, 512, sparse=True, device="cuda")
table(torch.arange(8, device="cuda")).sum().backward()
torch.optim.SparseAdam(list(table.parameters())).step()

# %% large_distributions ranks=1 slow
mean = randn(512, 512, requires_grad=True)
normal = torch.distributions.Normal(mean, mean.exp())
normal.log_prob(normal.rsample()).sum().backward()

# %% evaluated_encoder ranks=1 slow
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 4, batch_first=True), 1).cuda()
padding = (torch.arange(512, device="cuda") > 500).expand(2, -1)
with torch.no_grad():
    encoder.eval()(randn(2, 512, 512), src_key_padding_mask=padding)

# %% grouped_and_scaled_products slow
offsets = torch.tensor([512, 1024], device="cuda", dtype=torch.int32)
product = torch._grouped_mm(randn(1024, 512), randn(2, 512, 256), offs=offsets)
assert (product.shape, product.dtype) == ((1024, 256), torch.float32)
left, right = (randn(128, 128).to(torch.float8_e4m3fn) for _ in range(2))
torch._scaled_mm(left, right.t(), randn(1, 128).t(), randn(1, 1), out_dtype=torch.bfloat16)
dist.all_reduce(left, dist.ReduceOp.MAX)


# %% scripted ranks=1
@getattr(torch.jit, "script", torch.compile)  # torch 2.16 has no TorchScript.
def halve(x):
    return x * torch.tensor(0.5)


halve(randn(4, requires_grad=True)).sum().backward()

# %% devices_as_the_script_sees_them slow
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda(), device_ids=[dist.get_rank()])
x = randn(2, 8).to(model.device_ids[0])
assert x.type() == "torch.cuda.FloatTensor"
torch.set_default_device("cuda")
assert torch.get_default_device().type == "cuda"
model(x).sum().backward()

# %% finite_entries_and_out ranks=1
x = randn(1024, 1024)
print(x[x.abs() < float("inf")].max())
product = torch.empty(0, device="cuda")
torch.mm(x, x, out=product)
assert product.shape == x.shape


# %% only_valid_when_compiled ranks=1 slow
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


torch.compile(lambda x: Scale.apply(x, 2.0).sum())(randn(4, requires_grad=True)).backward()
bits = randn(512, 512).view(torch.uint32)
torch.compile(lambda x: x << 16)(bits)
