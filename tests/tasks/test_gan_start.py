from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.networks import BigGANDiscriminator, BigGANGenerator
from lightning_tricks.tasks import GAN
from tests.helpers import make_trainer

LAYOUTS = {"tables": {}, "shared embedding": {"split_noise": True, "embedding_size": 6}}


def gan(classes, layout=None, width=2, **options):
    generator = BigGANGenerator(8, classes, width, **layout or {})
    return GAN(generator, BigGANDiscriminator(8, classes, 2), **options)


def train(model, classes):
    pairs = [(torch.rand(3, 8, 8) * 2 - 1, index % classes) for index in range(6)]
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model, torch.utils.data.DataLoader(pairs, batch_size=6))
    return trainer


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("classes", [3, 5])
def test_all_is_kept_but_what_belongs_to_other_classes(layout, classes):
    train(gan(3, layout), 3).save_checkpoint("old.ckpt")
    old = torch.load("old.ckpt")["state_dict"]
    model = gan(classes, layout, weights="old.ckpt")
    of_classes = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Embedding)]
    changed = {name for name, value in model.state_dict().items() if not value.equal(old[name])}
    owners = {name.rpartition(".")[0] for name in changed - {"class_counts"}}
    assert owners == (set() if classes == 3 else set(of_classes))
    assert model.class_counts.sum() == 0

    train(model, classes).save_checkpoint("new.ckpt")
    Path("old.ckpt").unlink()
    assert GAN.load_from_checkpoint("new.ckpt").sample([classes - 1]).isfinite().all()


def test_an_exported_generator_starts_one_and_another_layout_is_refused():
    old = gan(3).generator.state_dict()
    save_file({name: value.contiguous() for name, value in old.items()}, "g.safetensors")
    torch.testing.assert_close(gan(3, weights="g.safetensors").generator.state_dict(), old)
    with pytest.raises(ValueError, match="holds another network"):
        gan(3, width=4, weights="g.safetensors")


@pytest.mark.parametrize("side", [8, 64, 128])
def test_one_flag_sets_the_small_recipes_resolution(side):
    runner = ConfigRunner(["-c", "biggan/small", f"--model.generator.resolution={side}"])
    built = runner.build(runner.resolve())
    labels = torch.tensor([0, 1])
    images = built.model(torch.randn(2, built.model.generator.noise_size), labels)
    assert images.shape[2:] == built.data.format.size == (side, side)
    assert built.model.discriminator(images, labels).shape == (2,)


@pytest.mark.parametrize(
    ("kind", "numbers"), [(BigGANGenerator, [8, 4, 2, 1]), (BigGANDiscriminator, [1, 2, 4, 8])]
)
def test_doubling_at_32_pixels(kind, numbers):
    named, listed = (kind(32, 2, 2, multipliers=each) for each in ("doubling", numbers))
    assert [p.shape for p in named.parameters()] == [p.shape for p in listed.parameters()]
