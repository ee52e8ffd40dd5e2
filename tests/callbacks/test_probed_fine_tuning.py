import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_tricks.analysis.logistic import PENALTIES, fit_head
from lightning_tricks.callbacks import EMA, SWA, LinearProbeFineTuning
from lightning_tricks.optim.pretrained_rates import pretrained_lr_factor
from tests.callbacks import toys
from tests.callbacks.probed import INPUTS, LABELS, OldNamespacePretrained, Pretrained, loader
from tests.helpers import make_trainer, run_on_two_ranks


def fitted(module, *callbacks, data=None, ckpt_path=None, **options):
    callbacks = [LinearProbeFineTuning(), *callbacks]
    trainer = make_trainer(callbacks=callbacks, **{"max_epochs": 2} | options)
    trainer.fit(module, data or loader(), ckpt_path=ckpt_path)
    return module


@pytest.mark.parametrize("signal", [0.3, 1.0, 3.0])
def test_the_head_is_scikit_learns_cross_validated_logistic_regression(signal):
    torch.manual_seed(0)
    labels = torch.arange(200) // 50
    features = 7 * (torch.randn(200, 40) + signal * F.one_hot(labels, 40)) + 100
    centred = features - features.mean(0)
    scaled = centred / centred.square().mean().sqrt()
    search = GridSearchCV(
        LogisticRegression(tol=1e-8, max_iter=500),
        {"C": [1 / penalty for penalty in PENALTIES]},
        scoring="neg_log_loss",
        cv=PredefinedSplit(torch.arange(200) % 5),
    )
    expected = torch.tensor(search.fit(scaled, labels).predict_proba(scaled)).float()
    ours = fit_head(features, labels, 4)(features).softmax(1)
    torch.testing.assert_close(ours, expected, atol=5e-3, rtol=0)


def test_a_class_without_samples_and_a_dead_unit_stay_finite_and_unlikely():
    features = torch.cat([INPUTS, torch.zeros(len(INPUTS), 1)], 1)
    head = fit_head(features, LABELS, 4)
    assert not head.weight[:, -1].any()
    assert 0 < head(features).softmax(1)[:, 3].mean() < 0.02


@pytest.mark.parametrize("labels", [LABELS, F.one_hot(LABELS).float()], ids=["one", "several"])
def test_training_starts_from_the_probe_of_the_evaluated_features(labels):
    module = fitted(Pretrained(lr=0), data=loader(labels)).eval()
    expected = fit_head(module.net[:-1](INPUTS).detach(), labels, 3)
    torch.testing.assert_close(module.net[-1].weight, expected.weight, atol=1e-3, rtol=0)
    assert (module.net(INPUTS).argmax(1) == LABELS).float().mean() > 0.8


def test_the_first_step_under_autocast_already_has_the_probe():
    losses = []

    class Watched(Pretrained):
        def on_before_backward(self, loss):
            losses.append(float(loss.detach()))

    fitted(Watched(), precision="bf16-mixed")
    assert losses[0] < 0.6


@pytest.mark.parametrize("averager", [None, SWA, EMA])
def test_pretrained_statistics_stay_also_under_an_average(averager):
    module = fitted(Pretrained(), *([averager()] if averager else []), max_epochs=4)
    torch.testing.assert_close(module.net[1].running_mean, torch.full((12,), 0.5))
    assert module.net[1].training


def test_a_new_batch_norm_learns_its_statistics():
    module = Pretrained()
    module.net[1].reset_running_stats()
    assert fitted(module).net[1].running_mean.abs().min() > 0


def test_adams_first_step_is_a_fiftieth_of_one_share_of_small_and_large_weights():
    for scale in 0.1, 1.0:
        module = Pretrained()
        before = module.net[0].weight.data.mul_(scale).clone()
        step = (fitted(module, max_steps=1).net[0].weight - before).abs().median()
        assert (step / before.square().mean().sqrt()).item() == pytest.approx(0.0025 / 50, rel=0.05)


def test_layer_norm_slows_a_body_and_sgd_gets_a_tenth():
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.weight, 0.02)
    body = nn.Sequential(layer, nn.LayerNorm(4))
    adam = torch.optim.AdamW(body.parameters())
    assert pretrained_lr_factor(layer, layer.parameters(), adam) == 0.05
    assert pretrained_lr_factor(body, body.parameters(), adam) == 0.02
    assert pretrained_lr_factor(body, body.parameters(), torch.optim.SGD(body.parameters())) == 0.1


def test_a_resumed_run_ends_alike():
    whole = fitted(Pretrained(lr=0.05), toys.every_epoch(), enable_checkpointing=True)
    resumed = fitted(Pretrained(lr=0.05), ckpt_path="epochs/epoch=0.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_one_callback_serves_two_fits_and_both_namespaces_and_leaves_no_hook():
    callback = LinearProbeFineTuning()
    ours = Pretrained()
    theirs = OldNamespacePretrained()
    make_trainer(callbacks=callback, max_epochs=2).fit(ours, loader())
    make_trainer(pytorch_lightning, callbacks=callback, max_epochs=2).fit(theirs, loader())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not any(layer._forward_pre_hooks for layer in ours.modules())


def test_two_ranks_start_from_one_head(tmp_path):
    run_on_two_ranks("tests.callbacks.probed", tmp_path)
    torch.testing.assert_close(*(torch.load(f"rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("head", "data", "message"),
    [
        (None, loader(torch.rand(96, 3)), "indices of 3 classes"),
        (None, toys.dict_loader(), "two tensors"),
        (nn.Linear(12, 3, bias=False), loader(), "with a bias"),
    ],
)
def test_what_no_probe_can_fit_is_refused(head, data, message):
    with pytest.raises(ValueError, match=f"{message}.*Use FineTuning"):
        fitted(Pretrained(head=head), data=data)


def test_the_probe_sees_what_the_step_does_to_the_inputs():
    class Scaling(Pretrained):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] / 255 - 0.5, batch[1]), batch_idx)

    pixels = DataLoader(TensorDataset((INPUTS + 0.5) * 255, LABELS), 16)
    scaled = fitted(Scaling(lr=0), data=pixels).net[-1].weight
    torch.testing.assert_close(scaled, fitted(Pretrained(lr=0)).net[-1].weight, atol=1e-2, rtol=0)


def test_a_sample_that_misses_classes_is_named():
    by_class = DataLoader(TensorDataset(*(t[LABELS.argsort()] for t in (INPUTS, LABELS))), 16)
    trainer = make_trainer(callbacks=LinearProbeFineTuning(max_samples=48), max_steps=1)
    with pytest.warns(UserWarning, match="lack 1 of 3 classes"):
        trainer.fit(Pretrained(), by_class)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_step_that_moves_samples_needs_logits_of(mixes):
    class Shuffling(Pretrained):
        def training_step(self, batch, batch_idx):
            inputs, labels = batch
            order = torch.randperm(len(labels))
            moved = inputs.lerp(inputs[order], 0.5) if mixes else inputs[order]
            return super().training_step((moved, labels[order]), batch_idx)

    with pytest.raises(ValueError, match="logits_of"):
        fitted(Shuffling())
    Shuffling.logits_of = lambda self, inputs: self.net(inputs)
    expected = fitted(Pretrained(lr=0)).net[-1].weight
    torch.testing.assert_close(fitted(Shuffling(lr=0)).net[-1].weight, expected)


def test_a_metric_is_not_named_as_the_head(caplog):
    module = Pretrained()
    module.accuracy = MulticlassAccuracy(3)
    with caplog.at_level("INFO"):
        fitted(module)
    assert "takes net.4 for the head" in caplog.text
