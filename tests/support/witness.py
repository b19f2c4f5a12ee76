"""Runs scripts on real ranks, with none of shardlens, and notes what rank 0 does.

    python witness.py JOBS.json

torch is imported once, and each rank is a fork. A job with a `gpu` has rank 0 alone, on real CUDA
tensors and torch's fake process group.
"""

import contextlib
import io
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COMMUNICATING = ("c10d", "_c10d_functional", "_dtensor")
DTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64", "bool": "b8"}
DTYPES |= {"int64": "i64", "int32": "i32", "uint8": "u8"}


class Witness(TorchDispatchMode):
    """Notes each op on DTensors and each collective, with the types of its operands."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        operands = ", ".join(map(spell, tensors))
        if DTensor in types and str((kwargs or {}).get("device") or tensors[0].device) != "meta":
            self.events.append(f"{op}({operands})")
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        names = [argument.name for argument in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        group = given.get("process_group", given.get("group_name"))
        if op.namespace in COMMUNICATING and group is not None:
            self.events.append(f"{op}({operands}) among {ranks_of(group)}")
        return op(*args, **kwargs or {})


def spell(tensor):
    text = f"{DTYPES[str(tensor.dtype).removeprefix('torch.')]}{list(tensor.shape)}"
    if isinstance(tensor, DTensor):
        placements = ("MaskP(sum)" if "Mask" in str(p) else str(p) for p in tensor.placements)
        text = " ".join([text, *placements, f"local {spell(tensor._local_tensor)}"])
    return text


def ranks_of(group):
    if isinstance(group, str):
        group = c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return dist.get_process_group_ranks(group)


def run_rank(job, rank):
    size, result = job["world_size"], Path(job["result"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(result.parent)
    signal.alarm(500)
    if job["gpu"]:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    else:
        store = dist.FileStore(f"{result}.store", size)
        dist.init_process_group("gloo", rank=rank, world_size=size, store=store)
    dist.init_process_group = lambda *_, **__: None
    torch.compiler.set_stance("force_eager")
    sys.argv = [job["script"], *job["args"]]
    error, output = None, io.StringIO()
    with Witness() as witness, contextlib.redirect_stdout(output):
        try:
            runpy.run_path(job["script"], run_name="__main__")
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    if rank == 0:
        account = {"events": witness.events, "error": error, "output": output.getvalue()}
        result.write_text(json.dumps(account))


def run_job(job):
    """The ranks end together, so that none finds another gone in the middle of a collective."""
    ranks = range(1 if job["gpu"] else job["world_size"])
    done_reader, done_writer = os.pipe()
    children = []
    for rank in ranks:
        if not (child := os.fork()):
            try:
                run_rank(job, rank)
                os.close(done_writer)
                os.read(done_reader, 1)
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
            os._exit(0)
        children.append(child)
    os.close(done_writer)
    os.close(done_reader)
    for child in children:
        os.waitpid(child, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run_job(job)
