import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lightning_tricks.callbacks import ExactResume, HardSamples
from lightning_tricks.callbacks.hard_samples import weighted_order
from lightning_tricks.data import ImageData
from lightning_tricks.networks import MLP
from lightning_tricks.tasks import Classifier, MultiLabelClassifier
from tests.callbacks import toys
from tests.helpers import make_trainer, run_on_two_ranks

COUNT = 40


class Behaviour:
    """Its samples are numbers, and a number is its own loss."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.seen = {}

    def training_step(self, batch, batch_idx):
        self.seen.setdefault(self.current_epoch, []).extend(batch.tolist())
        self.sample_losses = batch.float()
        return self.layer(batch.float()[:, None]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Numbers(Behaviour, pl.LightningModule):
    pass


class OldNumbers(Behaviour, pytorch_lightning.LightningModule):
    pass


def numbers(**options):
    return DataLoader(range(COUNT), 4, **{"shuffle": True} | options)


def assert_hard_ones_come_twice(shown):
    assert len(shown) == COUNT
    # The twelve hard ones are due 40 / (12 + 28 / 4) = 2.1 times, and the others 0.53 times.
    assert all(shown.count(index) in ((2, 3) if index >= 28 else (0, 1)) for index in range(COUNT))


def test_each_sample_is_drawn_as_often_as_its_weight_says():
    losses = torch.tensor([0.1, 5.0, torch.nan, 0.2, 3.0, 4.0])
    generator = torch.Generator().manual_seed(0)
    orders = [weighted_order(losses, 0.4, 0.25, generator) for _ in range(2000)]
    counts = torch.stack([order.bincount(minlength=6) for order in orders]).float()
    due = torch.tensor([0.25, 1, 1, 0.25, 1, 1]) * 6 / 4.5
    assert (counts - due).abs().max() < 1
    torch.testing.assert_close(counts.mean(0), due, atol=0.04, rtol=0)


@pytest.mark.parametrize(
    ("namespace", "kind", "workers"),
    [(pl, Numbers, 0), (pl, Numbers, 1), (pytorch_lightning, OldNumbers, 0)],
)
def test_losses_reach_their_samples_and_the_loader_is_left_as_it_was(namespace, kind, workers):
    module = kind()
    loader = numbers(num_workers=workers)
    make_trainer(namespace, callbacks=HardSamples(), max_epochs=4).fit(module, loader)
    assert sorted(module.seen[0]) == sorted(module.seen[1]) == list(range(COUNT))
    assert_hard_ones_come_twice(module.seen[2])
    assert_hard_ones_come_twice(module.seen[3])
    assert module.seen[2] != module.seen[3]
    assert type(loader.batch_sampler.sampler) is RandomSampler


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
def test_a_resumed_classifier_ends_where_an_uninterrupted_one_does():
    def fit(*savers, ckpt_path=None):
        torch.manual_seed(0)
        model = Classifier(MLP((1, 8, 8), widths=[8]))
        callbacks = [HardSamples(1), *savers]
        trainer = make_trainer(callbacks=callbacks, max_epochs=3, enable_checkpointing=bool(savers))
        data = ImageData(batch_size=400, val_fraction=0, flip="alternate", shift=0.125)
        trainer.fit(model, data, ckpt_path=ckpt_path)
        return model.state_dict()

    expected = fit(toys.every_epoch())
    torch.testing.assert_close(fit(toys.every_step()), expected, rtol=0, atol=0)
    for path in "epochs/epoch=0", "epochs/epoch=1", "steps/step=4", "steps/step=6":
        torch.testing.assert_close(fit(ckpt_path=f"{path}.ckpt"), expected, rtol=0, atol=0)


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="shuffle=True"):
        make_trainer(callbacks=HardSamples(), max_epochs=1).fit(Numbers(), numbers(shuffle=False))
    pairs = toys.loader(shuffle=True)
    with pytest.raises(ValueError, match="sample_losses"):
        make_trainer(callbacks=HardSamples(), max_epochs=1).fit(toys.Toy(), pairs)


@pytest.mark.parametrize("mixup", [0, 1])
@pytest.mark.parametrize("kind", [Classifier, MultiLabelClassifier])
def test_a_classifiers_sample_losses_average_to_its_loss(kind, mixup):
    model = kind(nn.Linear(4, 3), mixup=mixup)
    labels = torch.rand(8, 3).round() if model.multi_label else torch.arange(8) % 3
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, DataLoader(TensorDataset(torch.randn(8, 4), labels), 8))
    assert model.sample_losses.shape == (8,)
    torch.testing.assert_close(model.sample_losses.mean(), trainer.callback_metrics["batch_loss"])


def test_two_ranks_share_their_losses_and_one_order():
    run_on_two_ranks("tests.callbacks.test_hard_samples")


if __name__ == "__main__":
    module = Numbers()
    callbacks = [HardSamples(1), ExactResume()]
    make_trainer(callbacks=callbacks, max_epochs=2, devices=2, strategy="ddp").fit(
        module, numbers()
    )
    ranks = [None, None]
    dist.all_gather_object(ranks, module.seen)
    assert sorted(ranks[0][0] + ranks[1][0]) == list(range(COUNT))
    assert_hard_ones_come_twice(ranks[0][1] + ranks[1][1])
