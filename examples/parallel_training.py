"""Train a small decoder with FSDP2 and tensor parallelism.

    torchrun --standalone --nproc-per-node 4 examples/parallel_training.py --tensor-parallel 2

With a Hopper GPU for each process it runs over NCCL, and otherwise on the CPU over gloo. The model
learns to count, and its losses are the same to rounding for any number of processes.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import why_no_gpu
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cutegemm

VOCABULARY, WIDTH, HEAD, BATCH, LENGTH = 256, 256, 32, 8, 32


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normal = cutegemm.rms_norm(x)
        # Each rank gets only its own heads, so their number is left to the shape.
        q, k, v = (
            layer(normal).unflatten(2, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        heads = cutegemm.attention(q, k, v, is_causal=True)
        normal, x = cutegemm.rms_norm(self.out(heads.transpose(1, 2).flatten(2)), residual=x)
        return x + self.down(F.gelu(self.up(normal)))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Parameter(torch.randn(VOCABULARY, WIDTH) * 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = cutegemm.rms_norm(self.blocks(self.embedding(tokens[:, :-1])))
        return cutegemm.linear_cross_entropy(x, self.head, tokens[:, 1:])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with FSDP2 and tensor parallelism.")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share a layer")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    ranks, sharing = int(os.environ["WORLD_SIZE"]), options.tensor_parallel
    if sharing < 1 or ranks % sharing or (WIDTH // HEAD) % sharing or BATCH % (ranks // sharing):
        parser.error(f"{ranks} ranks cannot share {WIDTH // HEAD} heads and {BATCH} sequences so")

    has_gpus = not why_no_gpu() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(device, (ranks // sharing, sharing), mesh_dim_names=("dp", "tp"))

    torch.manual_seed(0)
    model, policy = Decoder().to(device), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for block in model.blocks:
        columns = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        rows = {name: RowwiseParallel() for name in ("out", "down")}
        parallelize_module(block, mesh["tp"], {**columns, **rows})
        fully_shard(block, mesh=mesh["dp"], mp_policy=policy)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    report = cutegemm.swap_linears(model)  # or before sharding
    if dist.get_rank() == 0:
        print(f"{report}, on a {device} mesh of {tuple(mesh.shape)}")

    # The parameters lie on two meshes, which one foreach call cannot mix.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, foreach=False)
    for step in range(options.steps):
        tokens = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
        loss = model(tokens.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total.item() / ranks:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
