import copy

import pytest
import timm
import torch
from timm.optim import Muon
from torch import nn

from lightning_tricks.networks import NFResNet
from lightning_tricks.optim import ConvMuon, WarmupDecay
from lightning_tricks.optim.groups import decay_groups


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, seen = make(optimizer), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def test_warmup_then_torchs_cosine():
    ours = rates(lambda optimizer: WarmupDecay(optimizer, 0.2, total_steps=20), 20)
    cosine = rates(lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16), 16)
    assert ours == pytest.approx([0.5, 1, 1.5, 2, *cosine])


def test_linear_decay_stays_at_zero():
    ours = rates(lambda optimizer: WarmupDecay(optimizer, 0, "linear", total_steps=4), 6)
    assert ours == pytest.approx([2, 1.5, 1, 0.5, 0, 0])


@pytest.mark.parametrize("make", [lambda: NFResNet([1]), lambda: timm.create_model("test_nfnet")])
def test_only_weights_decay(make):
    network = make()
    decayed, exempt = decay_groups(network)
    names = {parameter: name for name, parameter in network.named_parameters()}
    assert {names[p] for p in decayed["params"]} == {n for n in names.values() if "weight" in n}
    assert exempt["weight_decay"] == 0
    assert len(decayed["params"]) + len(exempt["params"]) == len(names)


def test_conv_muon_orthogonalises_filters_and_gives_the_rest_to_adamw():
    conv, linear = torch.nn.Conv2d(4, 8, 3, bias=False), torch.nn.Linear(16, 8, bias=False)
    for weight in conv.weight, linear.weight:
        weight.data.zero_()
        weight.grad = torch.randn_like(weight) * torch.logspace(0, 1, 8).view(
            -1, *[1] * (weight.ndim - 1)
        )
    ConvMuon([conv.weight, linear.weight], lr=1, adamw_lr_factor=0.1, ns_steps=5).step()
    assert (
        torch.linalg.cond(conv.weight.flatten(1))
        < 2
        < torch.linalg.cond(conv.weight.grad.flatten(1))
    )
    assert torch.equal(linear.weight.sign(), -linear.weight.grad.sign())
    assert linear.weight.abs().std() < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0), (torch.float32, 0.005)])
def test_conv_muon_steps_as_timms_does_and_calls_a_hook_once(monkeypatch, dtype, tolerance):
    monkeypatch.setattr("lightning_tricks.optim.muon.fastest_dtype", lambda device: dtype)
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(2, 24, 3), nn.Conv2d(24, 4, 3))
    theirs = copy.deepcopy(ours)
    optimizer = ConvMuon(ours.parameters())
    pairs = list(zip(ours.parameters(), theirs.parameters(), strict=True))
    twins = dict(pairs)
    peer = Muon([g | {"params": [twins[p] for p in g["params"]]} for g in optimizer.param_groups])
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    for _ in range(3):
        for weight, twin in pairs:
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        optimizer.step()
        peer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)
    assert len(calls) == 3


def test_a_finished_run_that_is_extended_wastes_no_step_at_a_rate_of_zero():
    def schedule(total_steps, taken):
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
        scheduler = WarmupDecay(optimizer, 0, "linear", total_steps)
        for _ in range(taken):
            optimizer.step()
            scheduler.step()
        return scheduler

    finished = schedule(4, 4)
    extended = schedule(8, 0)
    extended.optimizer.load_state_dict(finished.optimizer.state_dict())
    extended.load_state_dict(finished.state_dict())
    assert extended.optimizer.param_groups[0]["lr"] == 0.5
