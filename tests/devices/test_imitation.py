"""The imitated device notices what the other tests rely on it to notice."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.devices.imitation import CUDA, DeviceError, imitated_cuda

FAULTS = {
    "mixed devices": lambda x: x + torch.ones(4),
    "joined devices": lambda x: torch.cat([x.cpu(), x]),
    "device indices": lambda x: torch.ones(4)[x.long()],
    "float64": lambda x: x.double(),
    "float64 from the host": lambda x: torch.ones(2).double().to(x.device),
    "numpy": lambda x: x.numpy(),
    "host generator": lambda x: torch.rand(2, generator=torch.Generator(), device=x.device),
    "host tensor in a collective": lambda x: dist.all_reduce(x.cpu()),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.tensor([1.0], device=x.device),
    "mask": lambda x: x[x > 0],
    "list of indices": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
}


@pytest.mark.parametrize("name", FAULTS)
def test_it_raises(name):
    with imitated_cuda(), pytest.raises(DeviceError):
        FAULTS[name](torch.ones(4, device=CUDA))


@pytest.mark.parametrize("name", WAITS)
def test_it_counts_one_wait(name):
    with imitated_cuda() as device:
        WAITS[name](torch.ones(4, device=CUDA))
    assert len(device.waits) == 1


def test_plain_training_neither_raises_nor_waits():
    with imitated_cuda() as device:
        weight = torch.ones(4, 3).to(CUDA, non_blocking=True).requires_grad_()
        F.cross_entropy(weight * torch.tensor(2.0), torch.zeros(4, device=CUDA).long()).backward()
        assert weight.grad.device == CUDA
    assert device.waits == []
    assert device.operations["nll_loss_backward"] == 1
