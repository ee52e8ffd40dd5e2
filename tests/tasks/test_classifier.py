import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks.data import ImageData
from lightning_tricks.networks import NFRegNet, NFResNet, ResNet
from lightning_tricks.optim import WarmupDecay
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer, write_images


def loader(inputs, labels, batch_size=16):
    return DataLoader(TensorDataset(inputs, labels), batch_size)


def test_metrics_equal_scikit_learn(tmp_path):
    labels = torch.arange(101) % 8
    logits = 2 * torch.randn(101, 8) + 3 * F.one_hot(labels)
    model = Classifier(nn.Identity(), label_smoothing=0.3, class_weights=[1, 2] * 4)
    (scores,) = make_trainer().validate(model, loader(logits, labels), verbose=False)

    probabilities = logits.double().softmax(1).numpy()
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels.numpy()
    gaps = np.bincount((confidence * 15).astype(int), confidence - right)
    assert scores == pytest.approx(
        {
            "val/loss": metrics.log_loss(labels, probabilities),
            "val/accuracy": right.mean(),
            "val/top5_accuracy": metrics.top_k_accuracy_score(labels, probabilities, k=5),
            "val/ece": np.abs(gaps).sum() / 101,
        },
        abs=1e-5,
    )
    assert (tmp_path / "figures/confusion_matrix.png").exists()


def test_a_diverged_network_scores_nan():
    data = loader(torch.full((4, 3), torch.nan), torch.tensor([0, 1, 2, 1]))
    assert np.isnan(make_trainer().test(Classifier(nn.Identity()), data)[0]["test/loss"])


def test_a_step_equals_plain_torch_and_spares_biases_from_decay():
    network, x, y = nn.Linear(5, 3), torch.randn(16, 5), torch.arange(16) % 3
    plain, weights = copy.deepcopy(network), [1.0, 2.0, 5.0]
    F.cross_entropy(plain(x), y, torch.tensor(weights), label_smoothing=0.1).backward()
    sgd = partial(torch.optim.SGD, lr=0.5, weight_decay=0.1)
    trainer = make_trainer(max_steps=1)
    trainer.fit(Classifier(network, sgd, label_smoothing=0.1, class_weights=weights), loader(x, y))
    torch.testing.assert_close(network.weight, 0.95 * plain.weight - 0.5 * plain.weight.grad)
    torch.testing.assert_close(network.bias, plain.bias - 0.5 * plain.bias.grad)
    assert trainer.optimizers[0].param_groups[0]["fused"]


@pytest.mark.parametrize("mixing", [{"mixup": 5.0}, {"cutmix": 5.0}, {"mixup": 5.0, "cutmix": 5.0}])
def test_mixed_targets_follow_the_mixed_pixels(mixing):
    network, seen = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4)), []
    network[2].register_forward_hook(lambda module, args, output: seen.extend([output, args[0]]))
    images = torch.eye(4)[:, :, None, None].repeat(1, 1, 8, 8)
    trainer = make_trainer(max_steps=1)
    trainer.fit(Classifier(network, **mixing), loader(images, torch.arange(4)))
    assert seen[1].max() < 1
    torch.testing.assert_close(trainer.callback_metrics["batch_loss"], F.cross_entropy(*seen))


def test_balanced_weights_count_each_class_alike(tmp_path):
    data = ImageData(write_images(tmp_path / "data", {"a": 6, "b": 2}), val_fraction=0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(432, 2))
    images, labels = next(iter(data.train_dataloader()))
    losses = F.cross_entropy(network(images), labels, reduction="none")
    trainer = make_trainer(max_steps=1)
    trainer.fit(Classifier(network, class_weights="balanced"), data)
    expected = (losses[labels == 0].mean() + losses[labels == 1].mean()) / 2
    torch.testing.assert_close(trainer.callback_metrics["batch_loss"], expected)


def test_flip_averaging_acts_only_in_evaluation():
    model = Classifier(nn.Flatten(), flip_average=True)
    images = torch.tensor([[[[1.0, 2.0, 5.0]]]])
    assert model(images).tolist() == [[1, 2, 5]]
    assert model.eval()(images).tolist() == [[3, 2, 3]]


def test_a_network_that_views_its_features_trains(tmp_path):
    class LeNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(400, 2)

        def forward(self, x):
            return self.linear(self.conv(x).view(len(x), -1))

    data = ImageData(write_images(tmp_path / "data", {"a": 20, "b": 20}), 8, shift=0.1, flip=True)
    trainer = make_trainer(max_epochs=3, gradient_clip_val=1.0, precision="bf16-mixed")
    trainer.fit(Classifier(LeNet()), data)
    assert trainer.callback_metrics["val/accuracy"] == 1
    assert {path.stem for path in tmp_path.glob("figures/*.png")} == {
        "learning_curves",
        "confusion_matrix",
    }


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        (partial(WarmupDecay, warmup=0, decay="linear"), 1 / 6),
        (partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5), 0.5),
        (partial(torch.optim.lr_scheduler.ReduceLROnPlateau, mode="max"), 1),
    ],
)
def test_schedulers_step_at_their_natural_interval(scheduler, expected):
    data = loader(torch.randn(48, 2), torch.arange(48) % 2)
    trainer = make_trainer(max_epochs=2)
    trainer.fit(Classifier(nn.Linear(2, 2), partial(torch.optim.SGD, lr=1), scheduler), data, data)
    assert trainer.callback_metrics["lr"] == pytest.approx(expected)


def save_after_a_step(model):
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, loader(torch.randn(4, 3, 16, 16), torch.arange(4)))
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


@pytest.mark.parametrize(
    "make",
    [
        partial(NFResNet, (1, 1), 4, widths=(8, 16), activation=nn.SiLU),
        partial(NFResNet, [1], 4, activation=partial(nn.ELU, alpha=0.5), conv=nn.Conv2d),
        partial(ResNet, [1], 4, norm=nn.InstanceNorm2d, stem="small"),
        partial(NFRegNet, width=0.2, num_classes=4),
        partial(ResNet, [1], 4, ordering="relu_bn_conv", norm=partial(nn.BatchNorm2d, eps=0.1)),
    ],
)
def test_a_checkpoint_rebuilds_a_model_made_in_python(make):
    model = Classifier(make(), partial(torch.optim.SGD, lr=0.3), WarmupDecay, mixup=0.2)
    images = torch.randn(2, 3, 16, 16)
    for _ in range(2):
        path = save_after_a_step(model)
        expected, model = model.eval()(images), Classifier.load_from_checkpoint(path)
        torch.testing.assert_close(model.eval()(images), expected)
    assert model.make_optimizer(model.parameters()).defaults["lr"] == 0.3


def test_what_a_checkpoint_cannot_hold_is_asked_for():
    model = Classifier(torchvision.models.squeezenet1_1(), lambda groups: torch.optim.SGD(groups))
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, loader(torch.randn(4, 3, 32, 32), torch.arange(4)))
    trainer.save_checkpoint("model.ckpt")
    with pytest.raises(Exception, match="network"):
        Classifier.load_from_checkpoint("model.ckpt")
    with pytest.warns(UserWarning, match="could not store optimizer"):
        loaded = Classifier.load_from_checkpoint(
            "model.ckpt", network=torchvision.models.squeezenet1_1()
        )
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(("width", "expected"), [(4, False), (8, True)])
def test_a_narrow_strided_shortcut_keeps_the_layout_in_which_its_backward_is_safe(width, expected):
    network = NFResNet([1, 1], 4, widths=[width, 16], stem="small", stem_width=8)
    assert Classifier(network).channels_last is expected
