from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_tricks.analysis.extractors import RandomConvFeatures
from lightning_tricks.callbacks import EMA, SWA, GradientClipping, SampleGrid, SignalPropagationPlot
from lightning_tricks.data import ImageData
from lightning_tricks.optim import WarmupDecay
from lightning_tricks.tasks import GAN
from tests.callbacks import discovered, toys
from tests.helpers import make_trainer, run_on_two_ranks, write_images
from tests.tasks.gans import IMAGES, LABELS, loader, model


class Painter(nn.Module):
    """Ignores the noise, so that a step can be worked out by hand."""

    noise_size, num_classes = 2, 3

    def __init__(self):
        super().__init__()
        self.pictures = nn.Parameter(torch.randn(3, 1, 8, 8))

    def forward(self, noise, labels):
        return self.pictures[labels].tanh()


class Critic(nn.Linear):
    def forward(self, images, labels):
        return super().forward(images.flatten(1)).gather(1, labels[:, None])


@pytest.mark.parametrize(("steps", "accumulate"), [(1, 1), (2, 1), (2, 3)])
def test_a_step_equals_a_loop_written_by_hand(steps, accumulate):
    def networks():
        torch.manual_seed(0)
        return Painter(), Critic(64, 3)

    rates = partial(torch.optim.SGD, lr=0.5), partial(torch.optim.SGD, lr=0.1)
    gan = GAN(*networks(), *rates, discriminator_steps=steps, accumulate=accumulate)
    make_trainer(max_steps=1).fit(gan, loader())

    generator, critic = networks()
    pieces = torch.arange(12).view(accumulate, steps, -1)
    for real in pieces.transpose(0, 1).flatten(1):
        x, y = IMAGES[real], LABELS[real]
        loss = (1 - critic(x, y)).relu().mean() + (1 + critic(generator(None, y), y)).relu().mean()
        critic.zero_grad()
        loss.backward()
        rates[1](critic.parameters()).step()
    y = LABELS[: 12 // steps]
    generator.zero_grad()
    (-critic(generator(None, y), y).mean()).backward()
    rates[0](generator.parameters()).step()
    expected = [*generator.parameters(), *critic.parameters()]
    torch.testing.assert_close(list(gan.parameters()), expected)


@pytest.mark.parametrize("steps", [1, 3])
def test_length_average_checkpoints_and_schedule_all_count_batches(steps):
    gan = model(discriminator_steps=steps, scheduler=partial(WarmupDecay, warmup=0, decay="linear"))
    run = toys.fit([toys.every_step()], gan, loader(), max_steps=6)
    (ema,) = (callback for callback in run.trainer.callbacks if isinstance(callback, EMA))
    assert len(run.recorder.batches) == run.trainer.global_step == ema.count == 6
    assert sorted(path.stem for path in Path("steps").iterdir()) == [
        f"step={n}" for n in range(1, 7)
    ]
    expected = [rate * (1 - n / 6) for n in range(6) for rate in [4e-4] * steps + [1e-4]]
    assert run.recorder.rates == pytest.approx(expected)
    assert all(name.startswith("generator.") for name in ema.store.names)


@pytest.mark.parametrize("name", sorted(set(discovered.NAMES) - {"SignalPropagationPlot"}))
def test_it_works_with_every_callback_and_reloads_to_the_logged_scores(name):
    options = {"precision": "bf16-mixed"}
    callbacks = [discovered.build(name, "generator"), toys.every_epoch()]
    trainer = make_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True, **options)
    trainer.fit(model(discriminator_steps=2, augment=["color", "cutout"]), loader(), loader())
    logged = {k: v.item() for k, v in trainer.callback_metrics.items() if k.startswith("val/")}
    logged = {k: v for k, v in logged.items() if not k.endswith(("/raw", ")"))}
    assert logged["val/frechet_random_conv"] > 0
    loaded = GAN.load_from_checkpoint("epochs/epoch=1.ckpt")
    assert make_trainer(**options).validate(loaded, loader(), verbose=False)[0] == pytest.approx(
        logged
    )


def test_a_signal_plot_says_why_it_cannot_feed_noise_and_what_to_do(tmp_path):
    with pytest.raises(ValueError, match=r"Pixels must be in.*noise=False"):
        make_trainer(max_steps=1, callbacks=SignalPropagationPlot()).fit(model(), loader())
    plot = SignalPropagationPlot(network="discriminator", noise=False)
    make_trainer(max_steps=1, callbacks=plot).fit(model(), loader())
    assert list(tmp_path.rglob("signal_propagation.png"))


def test_both_networks_are_clipped_under_a_scaler():
    callbacks = [GradientClipping([1e-3, 2e-3]), SWA(start=1)]
    gan = model()
    run = toys.fit(callbacks, gan, loader(), max_epochs=2, plugins=toys.with_scaler(init_scale=4))
    norms = [torch.cat([g.flatten() for g in used]).norm().item() for _, used in run.recorder.steps]
    assert len(norms) == 16
    assert all(
        5e-4 < norm <= limit * 1.001 for norm, limit in zip(norms, [2e-3, 1e-3] * 8, strict=True)
    )
    assert not any(isinstance(callback, EMA) for callback in run.trainer.callbacks)


def test_validation_and_grids_leave_training_alone_and_real_features_are_made_once(monkeypatch):
    plain, seen = model(), []
    make_trainer(max_epochs=3).fit(
        plain, DataLoader(loader().dataset, 12, generator=torch.Generator())
    )
    forward = RandomConvFeatures.forward
    monkeypatch.setattr(
        RandomConvFeatures, "forward", lambda s, x: seen.append(len(x)) or forward(s, x)
    )
    watched = model()
    train, val = (DataLoader(loader().dataset, 12, generator=torch.Generator()) for _ in range(2))
    make_trainer(max_epochs=3, callbacks=SampleGrid(5)).fit(watched, train, val)
    torch.testing.assert_close(list(watched.parameters()), list(plain.parameters()), rtol=0, atol=0)
    assert sum(seen) == 48 + 3 * 48
    assert watched.state_dict().keys() == model().state_dict().keys()
    names = ["samples", "samples_step_0000005", "samples_step_0000010"]
    assert sorted(path.stem for path in Path("figures").glob("samples*")) == names


def test_collapse_names_the_classes(tmp_path):
    class HalfCollapsed(Painter):
        noise_size = 64

        def forward(self, noise, labels):
            return (noise.view(-1, 1, 8, 8) * (labels != 1)[:, None, None, None]).tanh()

    root = write_images(tmp_path / "photos", {"ant": 8, "bee": 8, "cat": 8}, (8, 8))
    data = ImageData(root, val_fraction=0.6, channels=1)
    with pytest.warns(UserWarning, match="the samples of bee vary less"):
        (scores,) = make_trainer().validate(
            GAN(HalfCollapsed(), Critic(64, 3)), data, verbose=False
        )
    assert scores["val/collapsed_classes"] == 1


def test_any_normalisation_of_image_data_is_undone():
    gan, data = model(10), ImageData("digits", 16)
    images, _ = gan.unpack(next(iter(data.val_dataloader())), data)
    torch.testing.assert_close(images, data.dataset("val").images[:16] / 127.5 - 1)


def test_images_without_labels_train_and_labels_alone_predict():
    gan, trainer = model(classes=1, truncation=0.5), make_trainer(max_epochs=1)
    trainer.fit(gan, DataLoader(IMAGES, 16), DataLoader(IMAGES, 16))
    (images,) = trainer.predict(gan, DataLoader(torch.zeros(5, dtype=torch.long), batch_size=5))
    assert images.shape == (5, 1, 8, 8)
    assert gan.class_counts.tolist() == [49]


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({}, (IMAGES * 3, LABELS), r"must be in \[-1, 1\]"),
        ({}, (IMAGES, LABELS + 1), "labels up to 3"),
        ({}, (IMAGES,), "no labels"),
        ({}, (IMAGES[..., :6], LABELS), "image_size and channels"),
        ({"discriminator_steps": 7, "accumulate": 8}, (IMAGES, LABELS), "Raise the batch size"),
    ],
)
def test_unfit_data_is_named(options, batch, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(max_steps=1).fit(model(**options), DataLoader([batch], None))


def test_two_ranks_need_no_flag_and_score_as_one(tmp_path):
    run_on_two_ranks("tests.tasks.gans", tmp_path)
    gan = GAN.load_from_checkpoint("two.ckpt")
    (alone,) = make_trainer().validate(gan, loader(count=49), verbose=False)
    assert alone["val/samples"] == 49
    for logged in map(torch.load, ["0.pt", "1.pt"]):
        assert {name: logged[name] for name in alone} == pytest.approx(alone, rel=1e-4)
