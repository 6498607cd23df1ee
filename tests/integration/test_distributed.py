"""Two processes on this machine, each with half of a batch, get the gradients of one."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from anymamba.models import MambaConfig, MambaLMHeadModel
from tests.support.accuracy import assert_near
from tests.support.layers import randomised

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed"),
]


def model_and_batch(layer):
    torch.manual_seed(0)
    ssm = {"layer": layer} | ({"headdim": 8, "d_state": 8} if layer == "Mamba2" else {})
    attention = {"num_heads": 2, "causal": True, "rotary_emb_dim": 4}
    model = MambaLMHeadModel(MambaConfig(16, 8, 3, 32, ssm, [1], attention))
    return randomised(model), torch.randint(32, (4, 41))


def train_step(model, ids):
    logits = model(ids[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()


def sharded(model):
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.backbone.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def worker(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    # FSDP2 runs on the CPU from torch 2.6.
    for wrap in [DistributedDataParallel, sharded][: 1 + (torch.__version__ >= "2.6")]:
        for layer in ("Mamba1", "Mamba2"):
            (alone, ids), (model, _) = model_and_batch(layer), model_and_batch(layer)
            train_step(alone, ids)
            train_step(wrap(model), ids.chunk(2)[rank])
            for (name, ours), whole in zip(
                model.named_parameters(), alone.parameters(), strict=True
            ):
                gradient = ours.grad.full_tensor() if wrap is sharded else ours.grad
                assert_near(gradient, whole.grad, f"{wrap.__name__}, {layer}, {name}", 1e-4)
    dist.barrier()
    dist.destroy_process_group()
    # gloo's threads outlive their group, and one that wants the GIL during shutdown aborts.
    os._exit(0)


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
