"""One of two gloo ranks, on the loopback interface: `distributed_training.py RANK STORE`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import loopfuse


class Stack(nn.Sequential):
    def forward(self, x):  # Dynamo starts only in a user's own code
        for layer in self:
            x = layer(x)
        return x


def compiled(model, backend):
    return torch.compile(model, backend=backend) if backend else model


def data_parallel(model, mesh, backend):
    return compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend)


def sharded(model, mesh, backend):
    for at, block in enumerate(model):
        model[at] = fully_shard(compiled(block, backend), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh, backend):
    for block in model:
        parallelize_module(block, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    return compiled(model, backend)


def losses(wrap, mesh, backend):
    torch.manual_seed(0)
    block = lambda: Stack(nn.LayerNorm(32), nn.Linear(32, 5000), nn.GELU(), nn.Linear(5000, 32))
    model = wrap(Stack(block(), block()), mesh, backend)
    optimiser, found = torch.optim.SGD(model.parameters(), 0.01, foreach=False), []
    torch.manual_seed(0 if wrap is tensor_parallel else dist.get_rank())
    for x in torch.randn(4, 20, 32):
        optimiser.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimiser.step()
        found.append(loss.item())
    return found


def exchange(x, y, group):
    """Each rank fuses other work around the collectives, which must still pair up."""
    first = collectives.all_reduce(x.sin() if dist.get_rank() else x.flip(0), "sum", group)
    second = collectives.all_reduce(y * 2, "max", group)
    return second.sum() + x.cos(), first + 1


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for wrap in (data_parallel, sharded, tensor_parallel):
        with loopfuse.record() as compilations:
            got = losses(wrap, mesh, "loopfuse")
        torch.testing.assert_close(got, losses(wrap, mesh, None), rtol=1e-5, atol=0)
        assert {each.provenance.kind for each in compilations if each.launch_count} >= {"backward"}
        print(wrap.__name__, "matches eager")
    args = torch.randn(50), torch.randn(50), dist.group.WORLD
    want = [x + 0 for x in exchange(*args)]
    torch.testing.assert_close([x + 0 for x in compiled(exchange, "loopfuse")(*args)], want)
    print("the exchange matches eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
