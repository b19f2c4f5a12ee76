"""What cannot be simulated is shardlens's limit, and never the script's error."""

import pytest

from support.program import check_targets, write_files
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

MESH = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones
mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
"""
LOOP = """
import torch
model = torch.nn.Linear(4, 4)
for step in range(100):
    model(torch.ones(4)).sum().backward()
    if step % 10 == 9:
        validated = step
"""
SCRIPTS = {
    # Takes a private name away, as a later torch may.
    "changed_torch.py": "import torch\n"
    + "del torch.utils._foreach_utils._get_foreach_kernels_supported_devices"
    + MESH
    + "ones(4, 4, device_mesh=mesh, placements=[Shard(0)]).redistribute(mesh, [Shard(1)])\n",
    # Gives a private function an argument more.
    "extended_torch.py": """
import torch
from torch.distributed.tensor import _collective_utils as utilities, placement_types as types
real = utilities.shard_dim_alltoall
utilities.shard_dim_alltoall = lambda *args, overlap: real(*args)
types.shard_dim_alltoall = lambda *args: utilities.shard_dim_alltoall(*args, overlap=True)
"""
    + MESH
    + "ones(4, 4, device_mesh=mesh, placements=[Shard(0)]).redistribute(mesh, [Shard(1)])\n",
    "gpu_package.py": MESH
    + "ones(4, device_mesh=mesh, placements=[Shard(0)]).full_tensor()\n"
    + "import deep_ep\n",
    "offloading.py": MESH
    + "kept = ones(4, device_mesh=mesh, placements=[Shard(0)]).full_tensor().cpu()\n"
    + "assert not kept.is_cuda\n",
    "calling.py": MESH + "import torch.distributed.rpc as rpc\nrpc.init_rpc('worker')\n",
    "validated_later.py": LOOP + "print(validated)\n",
    "misspelt.py": LOOP + "print(valdiated)\n",
    "own_gradients.py": MESH
    + """
weight = ones(4, device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
while True:
    (weight.grad,) = torch.autograd.grad(weight.square().sum().full_tensor(), [weight])
    optimizer.step()
""",
    "vendoring.py": MESH
    + """
import sys
sys.path.insert(0, "vendor")
import gatherer
gatherer.gather(ones(4, device_mesh=mesh, placements=[Shard(0)]))
""",
}
VENDORED = {
    "vendor/gatherer/__init__.py": "def gather(tensor):\n    return tensor.full_tensor()\n",
    "vendor/gatherer-1.0.dist-info/METADATA": "Name: gatherer\n",
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_files(folder, SCRIPTS | VENDORED)
    return check_targets(folder, {name: {"world-size": 2, **WITHOUT_DYNAMO} for name in SCRIPTS})


def test_only_the_feature_whose_private_name_is_gone_degrades(checked):
    changed = checked["changed_torch.py"]
    assert_clean(changed)
    (note,) = changed.diagnostics
    assert note["message"].startswith("shardlens does not support foreach optimizers on torch")
    assert traffic(changed) == {"forward tp all_to_all": 1}


def test_only_the_feature_whose_private_function_has_changed_degrades(checked):
    extended = checked["extended_torch.py"]
    assert_clean(extended)
    (note,) = extended.diagnostics
    assert note["message"].startswith("shardlens does not support all-to-all between shards")
    assert traffic(extended) == {"forward tp all_gather": 1}


def test_a_missing_gpu_package_ends_the_run_at_its_line_and_keeps_the_rest(checked):
    stopped = checked["gpu_package.py"]
    assert not stopped.complete and not stopped.problems
    assert stopped.lines_of("simulation-limit") == [6]
    assert traffic(stopped) == {"forward tp all_gather": 1}


def test_remote_calls_end_the_run_at_once(checked):
    (note,) = checked["calling.py"].diagnostics
    assert (note["rule"], note["line"]) == ("simulation-limit", 6) and "rpc" in note["message"]


def test_a_name_that_a_later_iteration_would_bind_is_no_error(checked):
    assert not checked["validated_later.py"].problems
    assert checked["validated_later.py"].lines_of("simulation-limit") == [7]
    assert checked["misspelt.py"].lines_of("runtime-error") == [7]


def test_a_loop_that_takes_gradients_itself_is_left(checked):
    assert_clean(checked["own_gradients.py"])


def test_what_pip_installed_under_the_project_is_a_library(checked):
    assert [row["file"] for row in checked["vendoring.py"].collectives] == ["vendoring.py"]


def test_a_check_for_the_cpu_holds_after_a_move_there(checked):
    offloading = checked["offloading.py"]
    assert offloading.complete and not offloading.problems
    assert offloading.lines_of("simulation-limit") == []
