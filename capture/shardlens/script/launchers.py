"""The variables that `torchrun`, Slurm's `srun` and Open MPI's `mpirun` give a rank."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from shardlens.request import Request

Variables = dict[str, object]


def variables_of(request: Request) -> dict[str, str]:
    """The launcher's own, but for those that the target sets."""
    place = _Place(request.rank, request.world_size, request.local_world_size)
    variables = _LAUNCHERS[request.launcher].variables(place)
    return {name: str(value) for name, value in variables.items() if name not in request.env}


def set_environment(request: Request) -> None:
    """All but `variables_of`. Those of another launcher go: shardlens may run in a job of that."""
    others = [launcher for name, launcher in _LAUNCHERS.items() if name != request.launcher]
    place = _Place(request.rank, request.world_size, request.local_world_size)
    prefixes = tuple(prefix for launcher in others for prefix in launcher.prefixes)
    names = {name for launcher in others for name in launcher.variables(place)}
    for name in list(os.environ):
        if name in names or name.startswith(prefixes):
            del os.environ[name]
    # Only torchrun sets these two, but the batch scripts around the others export them.
    os.environ.update({"MASTER_ADDR": _host_name(0), "MASTER_PORT": "29500"} | request.env)
    if request.launcher == "srun":
        _provide_scontrol(place.hosts)


class _Place(NamedTuple):
    """Hosts are filled in the order of the ranks, so only the last may hold fewer."""

    rank: int
    world_size: int
    per_host: int

    @property
    def local_rank(self) -> int:
        return self.rank % self.per_host

    @property
    def host(self) -> int:
        return self.rank // self.per_host

    @property
    def hosts(self) -> int:
        return -(-self.world_size // self.per_host)

    @property
    def ranks_of_host(self) -> range:
        first = self.host * self.per_host
        return range(first, min(first + self.per_host, self.world_size))


def _of_torchrun(place: _Place) -> Variables:
    return {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.per_host,
        "GROUP_RANK": place.host,
        "GROUP_WORLD_SIZE": place.hosts,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }


def _of_srun(place: _Place) -> Variables:
    """Of a batch job with `--nodes`, `--ntasks-per-node` and a GPU for each task."""
    full_hosts, rest = divmod(place.world_size, place.per_host)
    counts = [f"{place.per_host}(x{full_hosts})" if full_hosts > 1 else place.per_host, rest]
    tasks = ",".join(str(count) for count in counts if count) if full_hosts else rest
    later_hosts = {1: "", 2: ",node1"}.get(place.hosts, f",node[1-{place.hosts - 1}]")
    gpus = ",".join(map(str, range(place.per_host)))
    values = {
        "PROCID": place.rank,
        "LOCALID": place.local_rank,
        "NODEID": place.host,
        "NTASKS NPROCS STEP_NUM_TASKS": place.world_size,
        "NNODES JOB_NUM_NODES STEP_NUM_NODES": place.hosts,
        "NODELIST JOB_NODELIST STEP_NODELIST": _host_name(0) + later_hosts,
        "NTASKS_PER_NODE GPUS_ON_NODE": place.per_host,
        "TASKS_PER_NODE STEP_TASKS_PER_NODE": tasks,
        "GTIDS": ",".join(map(str, place.ranks_of_host)),
        "JOB_GPUS STEP_GPUS": gpus,
        "CPUS_ON_NODE": place.per_host,
        "JOB_CPUS_PER_NODE": f"{place.per_host}(x{place.hosts})".removesuffix("(x1)"),
        "JOB_ID JOBID": 1,
        "STEP_ID STEPID": 0,
        "JOB_NAME CLUSTER_NAME JOB_PARTITION": "shardlens",
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST": _host_name(0),
        "LAUNCH_NODE_IPADDR SRUN_COMM_HOST": "127.0.0.1",
        "SRUN_COMM_PORT STEP_LAUNCHER_PORT": 29400,
        "TASK_PID": os.getpid(),
    }
    named = {f"SLURM_{name}": value for names, value in values.items() for name in names.split()}
    return named | {"SLURMD_NODENAME": _host_name(place.host)}


def _of_mpirun(place: _Place) -> Variables:
    return {
        "OMPI_COMM_WORLD_RANK": place.rank,
        "OMPI_COMM_WORLD_SIZE": place.world_size,
        "OMPI_COMM_WORLD_LOCAL_RANK": place.local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": len(place.ranks_of_host),
        # Its rank among all processes on the host, not the host's number.
        "OMPI_COMM_WORLD_NODE_RANK": place.local_rank,
        "OMPI_UNIVERSE_SIZE": place.world_size,
        "OMPI_NUM_APP_CTX": 1,
        "OMPI_COMMAND": os.path.basename(sys.executable),
        "PMIX_RANK": place.rank,
        "PMIX_NAMESPACE": "prterun-localhost-1@1",
        "PMIX_HOSTNAME": _host_name(place.host),
    }


class _Launcher(NamedTuple):
    variables: Callable[[_Place], Variables]
    prefixes: tuple[str, ...]
    """Of the further variables by which libraries recognise it."""


_LAUNCHERS = {
    "torchrun": _Launcher(_of_torchrun, ("TORCHELASTIC_",)),
    "srun": _Launcher(_of_srun, ("SLURM_",)),
    "mpirun": _Launcher(_of_mpirun, ("OMPI_", "PMIX_", "PMI_")),
}


def _host_name(index: int) -> str:
    """Scripts look up the address of the first."""
    return f"node{index}" if index else "localhost"


def _provide_scontrol(hosts: int) -> None:
    """Scripts find the first host with `scontrol show hostnames`."""
    folder = tempfile.mkdtemp()
    path = os.path.join(folder, "scontrol")
    with open(path, "w") as program:
        program.write(_SCONTROL.format(last=hosts - 1))
    os.chmod(path, 0o700)
    os.environ["PATH"] = folder + os.pathsep + os.environ.get("PATH", os.defpath)


_SCONTROL = """#!/bin/sh
case "$1 $2" in
  "show hostn"*) echo localhost; seq -f node%.0f 1 {last} ;;
  *) echo "shardlens simulates only 'scontrol show hostnames'" >&2; exit 1 ;;
esac
"""
