import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lightning_tricks.callbacks import ExactResume
from lightning_tricks.data import ResumableLoader
from tests.callbacks import toys
from tests.helpers import make_trainer


class Augmented(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return toys.X[index] + torch.randn(4), toys.Y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in torch.randperm(14))


class Noisy(toys.Toy):
    def __init__(self):
        super().__init__(lambda _: nn.Dropout())


def shuffled(kind=DataLoader, seeded=False, **options):
    generator = torch.Generator().manual_seed(5) if seeded else None
    return kind(Augmented(), 4, shuffle=True, generator=generator, **options)


def train(loader, *callbacks, path=None, **options):
    module = Noisy()
    # A resumed process starts from other random numbers.
    torch.manual_seed(1 if path is None else 2)
    trainer = make_trainer(
        callbacks=list(callbacks), max_epochs=3, enable_checkpointing=len(callbacks) > 1, **options
    )
    trainer.fit(module, loader, toys.loader(), ckpt_path=path)
    assert "on_run_start" not in vars(trainer.fit_loop.epoch_loop)
    return module.state_dict()


LOADERS = {
    "plain": shuffled,
    "workers": lambda: shuffled(num_workers=1),
    "generator": lambda: shuffled(seeded=True),
    "generator and workers": lambda: shuffled(seeded=True, num_workers=1),
    "resumable with workers": lambda: shuffled(ResumableLoader, num_workers=1),
    "resumable with a generator": lambda: shuffled(ResumableLoader, seeded=True),
    "resumable with persistent workers": lambda: shuffled(
        ResumableLoader, num_workers=1, persistent_workers=True
    ),
    "persistent with a generator": lambda: shuffled(
        ResumableLoader, seeded=True, num_workers=1, persistent_workers=True
    ),
    "sampler by epoch": lambda: DataLoader(
        Augmented(), 4, sampler=DistributedSampler(Augmented(), 1, 0), num_workers=1
    ),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in LOADERS),
        ("plain", {"limit_val_batches": 0}),
        ("plain", {"val_check_interval": 2, "num_sanity_val_steps": 1}),
        ("resumable with persistent workers", {"limit_train_batches": 3}),
        ("generator", {"limit_train_batches": 3}),
    ],
)
def test_every_checkpoint_leads_to_the_same_weights(name, options):
    make = LOADERS[name]
    expected = train(make(), ExactResume(), toys.every_epoch(), toys.every_step(), **options)
    steps = [f"steps/step={step}.ckpt" for step in (1, 4, 6)]
    for path in [*sorted(Path("epochs").iterdir())[:2], *steps]:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "ExactResume")
            resumed = train(make(), ExactResume(), path=path, **options)
        assert all(resumed[key].equal(expected[key]) for key in expected), path


def test_a_run_that_is_interrupted_twice_in_one_epoch():
    expected = train(shuffled(), ExactResume(), toys.every_step())
    train(shuffled(), ExactResume(), toys.every_step("again"), path="steps/step=5.ckpt")
    resumed = train(shuffled(), ExactResume(), path="again/step=7.ckpt")
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_a_stream_is_exact_from_the_end_of_an_epoch_and_within_one_says_that_it_is_not():
    loader = DataLoader(Stream(), 4)
    expected = train(loader, ExactResume(), toys.every_step(), toys.every_epoch())
    resumed = train(loader, ExactResume(), path="epochs/epoch=0.ckpt")
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="what a stream draws"):
        train(loader, ExactResume(), path="steps/step=2.ckpt")


def test_a_stream_with_a_worker_is_exact_within_an_epoch():
    loader = DataLoader(Stream(), 4, num_workers=1)
    expected = train(loader, ExactResume(), toys.every_step())
    for step in 2, 7:
        resumed = train(loader, ExactResume(), path=f"steps/step={step}.ckpt")
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_without_workers_the_batches_are_those_of_a_run_without_it():
    expected = train(shuffled(), limit_val_batches=0)
    torch.testing.assert_close(train(shuffled(), ExactResume(), limit_val_batches=0), expected)


def test_a_skipped_validation_is_warned_of():
    train(shuffled(), ExactResume(), toys.every_step())
    with pytest.warns(UserWarning, match="skips that epoch's validation"):
        train(shuffled(), ExactResume(), path="steps/step=4.ckpt")


def test_persistent_workers_are_warned_of():
    train(shuffled(), ExactResume(), toys.every_epoch())
    loader = shuffled(num_workers=1, persistent_workers=True)
    with pytest.warns(UserWarning, match="persistent workers"):
        train(loader, ExactResume(), path="epochs/epoch=1.ckpt")
