"""A project whose names, paths and messages are markup or commands in some output format."""

from support.program import write_targets

NAME = "<script>alert(1)</script> | \"a\" 'b'"
FILE = "::error::<img src=x onerror=alert(1)>, 5% é\n#.py"
MESSAGE = '</script><b>*x*</b> | "q" ]]> %0A 100% ::error::y \x1b[2J'
MODULE = "<img src=x onerror=alert(1)>"
SECOND_LINE = "\n::error::forged"

SCRIPT = f"""\
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("<tp>",))  # </script><!-- \x1b[2J
model = torch.nn.Sequential()
model.add_module({MODULE!r}, torch.nn.Linear(8, 8))
parallelize_module(model[0], mesh, ColwiseParallel(output_layouts=Replicate()))
out = model(torch.ones(4, 8))
out.sum().backward()
é = "é😀"; raise ValueError({MESSAGE + SECOND_LINE!r})
"""


def write_hostile_project(folder):
    folder.mkdir(exist_ok=True)
    (folder / FILE).write_text(SCRIPT, encoding="utf-8")
    write_targets(folder, {NAME: {"script": FILE, "world-size": 2}})
