import copy
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from timm.utils import adaptive_clip_grad
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from lightning_tricks.callbacks import GradientClipping
from lightning_tricks.optim import clipping
from tests.callbacks import toys
from tests.callbacks.subjects import assert_same
from tests.callbacks.toys import Toy, ToyGAN, fit, weights

REFERENCES = {
    "norm": clip_grad_norm_,
    "value": clip_grad_value_,
    "per_parameter": lambda parameters, limit: [clip_grad_norm_(p, limit) for p in parameters],
    "adaptive": adaptive_clip_grad,
}
FUNCTIONS = {
    "norm": clipping.clip_by_norm_,
    "value": clipping.clip_by_value_,
    "per_parameter": clipping.clip_per_parameter_,
    "adaptive": clipping.clip_adaptively_,
}
PLAIN = partial(torch.optim.SGD, lr=0.5)


def by_hand(module, mode, limit, spared=(), batches=4):
    optimizer = module.make_optimizer(module.parameters())
    for batch in list(toys.loader())[:batches]:
        optimizer.zero_grad()
        module.loss(batch).backward()
        named = module.named_parameters()
        REFERENCES[mode]([p for n, p in named if n not in spared and p.grad is not None], limit)
        optimizer.step()
    return weights(module)


@pytest.mark.parametrize("mode", REFERENCES)
def test_the_functions_equal_torch_and_timm_on_every_shape(mode):
    shapes = [(), (5,), (4, 3), (3, 2, 3, 3), (2, 2)]
    ours = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    ours[3].data = ours[3].data.to(memory_format=torch.channels_last)
    ours[4].data.zero_()
    theirs = copy.deepcopy(ours)
    for left, right in zip(ours, theirs, strict=True):
        left.grad = torch.randn_like(left) * torch.rand(())
        right.grad = left.grad.clone()
    before = torch.cat([parameter.grad.flatten() for parameter in ours]).norm()
    norm, share = FUNCTIONS[mode](ours, 0.3)
    REFERENCES[mode](theirs, 0.3)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    torch.testing.assert_close(norm, before)
    assert 0 < share <= 1


def test_adaptive_clipping_in_several_groups_equals_timm(monkeypatch):
    monkeypatch.setattr(clipping, "CACHED_BYTES", 100)
    ours = [nn.Parameter(torch.randn(4, 3)) for _ in range(5)]
    theirs = copy.deepcopy(ours)
    for left, right, scale in zip(ours, theirs, (1e-4, 1e-4, 1e-4, 100, 100), strict=True):
        left.grad = scale * torch.randn(4, 3)
        right.grad = left.grad.clone()
    _, share = clipping.clip_adaptively_(ours, 0.3)
    adaptive_clip_grad(theirs, 0.3)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    assert share.item() == pytest.approx(0.4)


@pytest.mark.parametrize("mode", REFERENCES)
def test_sparse_gradients_are_clipped_like_dense_ones(mode):
    sparse, dense = nn.Embedding(5, 3, sparse=True), nn.Embedding(5, 3)
    dense.load_state_dict(sparse.state_dict())
    for table in sparse, dense:
        table(torch.tensor([1, 3, 3])).square().sum().backward()
        FUNCTIONS[mode]([table.weight], 0.1)
    torch.testing.assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)


@pytest.mark.parametrize("mode", REFERENCES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "scaler"])
@pytest.mark.parametrize("toy", [Toy, toys.ManualToy])
def test_the_update_equals_the_fp32_one(mode, fused, precision, toy):
    options = {"plugins": toys.with_scaler()} if precision == "scaler" else {"precision": precision}
    callback = GradientClipping(0.05, mode, clip_head=True)
    run = fit([callback], toy(optimizer=partial(PLAIN, fused=fused)), max_steps=1, **options)
    expected = by_hand(Toy(optimizer=PLAIN), mode, 0.05, batches=1)
    assert_same(weights(run.module), expected, 1e-5 if precision == "32" else 3e-3)

    plain = Toy()
    plain.loss(next(iter(toys.loader()))).backward()
    norm = clip_grad_norm_(plain.parameters(), 1e9)
    assert run.trainer.callback_metrics["grad/norm"].item() == pytest.approx(norm.item(), rel=0.02)


@pytest.mark.parametrize("bias", [False, True])
def test_adaptive_clipping_spares_the_head_wherever_it_is_defined(bias):
    class HeadFirst(Toy):
        def __init__(self):
            super().__init__()
            self.net[3] = nn.Linear(6, 2, bias=bias)
            self.net[0].bias.requires_grad_(False)
            self.entry, self.unused = nn.Linear(4, 4), nn.Linear(3, 3)

        def loss(self, batch):
            return super().loss((self.entry(batch[0]), batch[1]))

    run = fit([GradientClipping(0.01, "adaptive")], HeadFirst(), max_epochs=1)
    assert_same(weights(run.module), by_hand(HeadFirst(), "adaptive", 0.01, ["net.3.weight"]))


@pytest.mark.parametrize("exclude", ["net.0", ["*.0.weight", "net.0.b*"]])
def test_excluded_parameters_are_left_alone(exclude):
    run = fit([GradientClipping(0.05, exclude=exclude)], max_epochs=1)
    assert_same(weights(run.module), by_hand(Toy(), "norm", 0.05, ["net.0.weight", "net.0.bias"]))


def test_each_optimizer_has_its_own_threshold_and_log():
    run = fit([GradientClipping([0.01, None])], ToyGAN(), max_epochs=1)
    (_, critic), (made, generator) = run.recorder.steps[-2:]
    assert torch.cat([g.flatten() for g in critic]).norm().item() == pytest.approx(0.01, rel=1e-4)
    torch.testing.assert_close(generator, made)
    logged = run.trainer.callback_metrics
    assert (logged["grad_0/clipped"], logged["grad_1/clipped"]) == (1, 0)


@pytest.mark.parametrize("mode", REFERENCES)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_bad_gradient_reaches_neither_weights_nor_optimizer(mode, fused, scaled):
    class Poison(pl.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step in (0, 2):
                module.net[3 if trainer.global_step else 0].weight.grad[0, 0] = torch.inf

    def train(data, *callbacks):
        module = Toy(optimizer=partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5, fused=fused))
        clip = GradientClipping(0.05, mode, exclude="net.3")
        plugins = toys.with_scaler() if scaled else None
        return fit([*callbacks, clip], module, data, max_epochs=1, plugins=plugins)

    batches = list(toys.loader())
    poisoned = train(torch.utils.data.DataLoader(batches, None), Poison())
    clean = train(torch.utils.data.DataLoader(batches[1::2], None))
    assert_same(weights(poisoned.module), weights(clean.module), 1e-3 if scaled else 0)
    assert {int(state["step"]) for state in poisoned.trainer.optimizers[0].state.values()} == {2}
    assert poisoned.trainer.callback_metrics["grad/skipped"] == 2
    if scaled:
        assert poisoned.trainer.precision_plugin.scaler.get_scale() == 64


def test_only_an_unbroken_run_of_bad_gradients_stops_training():
    fit([GradientClipping(1.0, patience=3)], Toy(bad_steps=[1, 2, 4, 5]))
    with pytest.raises(FloatingPointError, match="3 steps in a row"):
        fit([GradientClipping(1.0, patience=3)], Toy(bad_steps=[1, 2, 3]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.0, "norm", "head"), "No parameter or module matches 'head'"),
        (([1.0, 2.0],), "2 thresholds for 1 optimizer"),
        ((1.0, "agc"), "mode must be one of"),
        ((0,), "must be positive"),
    ],
)
def test_mistakes_fail_at_the_start(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit([GradientClipping(*arguments)])
