"""Compares the estimates of `shardlens check` with published runs, and prints the tables.

docs/estimates.md has the method, and measurements/README.md the sources.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from support.program import REPOSITORY, WORKLOADS, check_targets

MEASUREMENTS = Path(__file__).with_name("measurements")
ONE_GPU_OPTIONS = ("model", "batch", "size", "precision", "recompute")
CLUSTER_OPTIONS = ("model", "batch", "tp", "recompute", "reshard", "norm", "compile")
RATIO_ONLY = "h100-2025-11"
"""These runs used other kernels than llama.py does."""
OWN_RUNS = (
    "gemma_2b 2 1024 MP no",
    "gemma_2b 4 2048 HP yes",
    "gemma_2b 2 1024 FP no",
    "gemma_2b 8 2048 MP no",
    "gpt2_large 8 1024 MP no",
    "gpt2_large 16 1024 HP yes",
    "gpt2_large 4 1024 FP no",
    "gpt2_large 1 128 MP no",
    "llama_1b 4 2048 MP no",
    "llama_1b 2 8192 HP yes",
    "t5_large 8 512 MP no",
)
"""The settings that `--only gpu` runs on this machine. No constant was fitted to them."""
STIFFNESS = 0.01
"""Holds a factor at 1 where the other models hardly use that kind of kernel."""


class Run(NamedTuple):
    row: dict[str, str]
    estimate: dict[str, Any]
    seconds: float | None
    """As measured, like `reserved`."""
    reserved: float | None

    @property
    def time_error(self) -> float | None:
        return self.seconds and self.estimate["step_seconds"] / self.seconds - 1

    @property
    def memory_error(self) -> float | None:
        return self.reserved and self.estimate["reserved_bytes"] / self.reserved - 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench-estimates", description=__doc__)
    parser.add_argument("--libraries", type=Path, default=Path(), help="those of one_gpu.py")
    parser.add_argument("--gpu", default="h100", help="this machine's, for --only gpu")
    parser.add_argument("--only", choices=["one_gpu", "cluster", "gpu"])
    options = parser.parse_args()
    if options.only == "gpu":
        report_own_runs(options.gpu, options.libraries)
        return
    if options.only != "cluster":
        report_one_gpu([run_one_gpu(row, options.libraries) for row in read_rows("one_gpu")])
    if options.only != "one_gpu":
        report_cluster([run_cluster(row) for row in read_rows("cluster")])


def read_rows(name: str) -> list[dict[str, str]]:
    with (MEASUREMENTS / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def estimate(script: str, row: dict[str, str], options: tuple[str, ...], **keys: Any) -> Any:
    arguments = [word for name in options for word in (f"--{name}", row[name])]
    rules = {"graph-break": "off", "recompile": "off"}
    target = {"script": WORKLOADS / script, "args": arguments, "cwd": WORKLOADS, "rules": rules}
    # The same folder each time, so that a second call finds the runs in the cache.
    folder = REPOSITORY / "build" / "bench-estimates" / "-".join(arguments[1::2])
    folder.mkdir(parents=True, exist_ok=True)
    found = check_targets(folder, {"run": target | {"timeout": 3600} | keys}, timeout=None)["run"]
    assert found.target["estimate"], found.problems
    return found.target["estimate"]


def run_one_gpu(row: dict[str, str], libraries: Path) -> Run:
    keys = {"world-size": 1, "env": {"PYTHONPATH": str(libraries.resolve())}}
    found = estimate("one_gpu.py", row, ONE_GPU_OPTIONS, **keys)
    run = Run(row, found, float(row["step_ms"]) / 1000, float(row["reserved_bytes"]))
    print_run(run, ONE_GPU_OPTIONS)
    return run


def report_own_runs(gpu: str, libraries: Path) -> None:
    rows = [dict(zip(ONE_GPU_OPTIONS, run.split(), strict=True)) for run in OWN_RUNS]
    keys = {"world-size": 1, "gpu": gpu, "env": {"PYTHONPATH": str(libraries.resolve())}}
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda r: estimate("one_gpu.py", r, ONE_GPU_OPTIONS, **keys), rows))
    for row, estimated in zip(rows, found, strict=True):
        command = [sys.executable, Path(__file__).with_name("time_steps.py")]
        command += [WORKLOADS / "one_gpu.py", *(f"--{name}={row[name]}" for name in row)]
        environment = os.environ | {"PYTHONPATH": str(libraries.resolve())}
        measured = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
        print_run(Run(row, estimated, **measured), ONE_GPU_OPTIONS)
        print(f"  fits: {estimated['fits']}, and on the GPU {measured['seconds'] is not None}")


def run_cluster(row: dict[str, str]) -> Run:
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{row['expandable'] == 'yes'}"}
    keys = {"world-size": int(row["world_size"]), "gpu": row["gpu"], "env": expandable}
    found = estimate("llama.py", row, CLUSTER_OPTIONS, **keys)
    tokens = int(row["batch"]) * (8192 if "llama3" in row["model"] else 4096) / int(row["tp"])
    speed, gibibytes = row["tokens_per_s_per_gpu"], row["reserved_gib"]
    seconds = tokens / float(speed) if speed else None
    run = Run(row, found, seconds, float(gibibytes) * 2**30 if gibibytes else None)
    print_run(run, ("set", "world_size", *CLUSTER_OPTIONS))
    return run


def print_run(run: Run, options: tuple[str, ...]) -> None:
    errors = ("" if e is None else f"{e:+.1%}" for e in (run.time_error, run.memory_error))
    figures = (
        f"{run.estimate['step_seconds']:.3f} s, {run.estimate['reserved_bytes'] / 2**30:.1f} GiB"
    )
    setting = " ".join(run.row[name] for name in options)
    print(f"{setting}: {figures}; time {next(errors)}, memory {next(errors)}", flush=True)


def report_one_gpu(runs: list[Run]) -> None:
    refitted = leave_one_model_out(runs, list(runs[0].estimate["kernel_seconds"]))
    print("\n| Model | Runs | Step time | Left out | Reserved memory |\n|---|---|---|---|---|")
    for model in [*dict.fromkeys(run.row["model"] for run in runs), "all"]:
        chosen = [i for i, run in enumerate(runs) if model in ("all", run.row["model"])]
        print_errors(model, [runs[i] for i in chosen], [refitted[i] for i in chosen])


def report_cluster(runs: list[Run]) -> None:
    print("\n| Runs | Count | Step time | Left out | Reserved memory |\n|---|---|---|---|---|")
    timed = [run for run in runs if run.seconds and run.row["set"] != RATIO_ONLY]
    pairs = []
    for gpu in dict.fromkeys(run.row["gpu"] for run in timed):
        same = [run for run in timed if run.row["gpu"] == gpu]
        pairs += zip(same, leave_one_model_out(same, ["matmul"]), strict=True)
    for name, compiled in (("eager", "no"), ("compiled", "yes")):
        chosen = [pair for pair in pairs if pair[0].row["compile"] == compiled]
        print_errors(name, [run for run, _ in chosen], [error for _, error in chosen])
    first, second = (run.time_error or 0 for run in runs if run.row["set"] == RATIO_ONLY)
    print(f"\n{RATIO_ONLY}: the ratio of its runs is off by {(1 + second) / (1 + first) - 1:+.1%}")
    right = sum(run.estimate["fits"] == (run.row["fits"] == "yes") for run in runs)
    print(f"`fits` is right in {right} of {len(runs)} runs")


def leave_one_model_out(runs: list[Run], kinds: list[str]) -> list[float]:
    """Each run's error, once a factor for each kind of kernel is fitted to the other models."""
    errors = numpy.array([run.time_error for run in runs])
    shares = numpy.array(
        [[r.estimate["kernel_seconds"][k] / r.seconds for k in kinds] for r in runs]
    )
    models = numpy.array([run.row["model"] for run in runs])
    refitted = []
    for share, error, model in zip(shares, errors, models, strict=True):
        others = shares[models != model]
        normal = others.T @ others + STIFFNESS * numpy.eye(len(kinds))
        changes = numpy.linalg.solve(normal, -others.T @ errors[models != model])
        refitted.append(float(error + share @ changes))
    return refitted


def print_errors(name: str, runs: list[Run], refitted: list[float]) -> None:
    columns = [[run.time_error for run in runs], refitted, [run.memory_error for run in runs]]
    sizes = [[abs(error) for error in column if error is not None] for column in columns]
    cells = [f"{statistics.mean(each):.1%} ({max(each):.1%})" for each in sizes]
    print(f"| {name} | {len(runs)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
