"""Runs checks in a group of real processes over gloo, which is started once for all of them."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": PATH}
ENVIRONMENT["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # no pool of workers for each rank


def run_checks(groups, device="cpu"):
    """`groups` maps a mesh's shape to its checks, each `(function, *arguments)`.

    Every function gets the mesh first. A group stops at its first failure, after which its ranks
    may be out of step. Returns that check of each group, if any, and the ranks' errors.
    """
    jobs = [
        (shape, [(f.__module__, f.__name__, rest) for f, *rest in checks])
        for shape, checks in groups.items()
    ]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, folder, device, json.dumps(jobs)]
        done = subprocess.run(
            command, env=os.environ | ENVIRONMENT | hidden, capture_output=True, text=True
        )
        passed = {path.name for path in Path(folder).iterdir()}
    failed = {}
    for i, (shape, checks) in enumerate(jobs):
        if rest := [check for j, check in enumerate(checks) if f"passed-{i}-{j}" not in passed]:
            failed[shape] = rest[0]
    return failed, done.stderr[-8000:]


def _rank(rank, folder, device, index, shape, checks):
    size, patience = torch.Size(shape).numel(), timedelta(seconds=300)
    store = f"file://{folder}/store-{index}"
    dist.init_process_group("gloo", store, patience, world_size=size, rank=rank)
    if device == "cuda":  # `init_device_mesh` would choose NCCL, which wants a GPU for each rank
        torch.cuda.set_device(0)
        mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    else:
        mesh = init_device_mesh(device, tuple(shape), mesh_dim_names=("dp", "tp")[-len(shape) :])
    for j, (module, name, arguments) in enumerate(checks):
        torch.manual_seed(0)
        getattr(importlib.import_module(module), name)(mesh, *arguments)
        dist.barrier()
        Path(folder, f"passed-{index}-{j}").touch()
    dist.destroy_process_group()


def main(folder, device, jobs):
    """On the CPU the ranks are forked after the imports, which take longer than most checks."""
    for index, (shape, checks) in enumerate(json.loads(jobs)):
        if device == "cpu":
            for module in ("torch._dynamo", *(module for module, *_ in checks)):
                importlib.import_module(module)
        arguments, size = (folder, device, index, shape, checks), torch.Size(shape).numel()
        method = "fork" if device == "cpu" else "spawn"
        try:
            torch.multiprocessing.start_processes(_rank, arguments, size, start_method=method)
        except torch.multiprocessing.ProcessRaisedException:
            traceback.print_exc()


if __name__ == "__main__":
    main(*sys.argv[1:])
