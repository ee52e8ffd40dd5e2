"""A GAN's scores tell real images from garbage, or else they are withheld."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

from lightning_tricks.analysis.extractors import RANDOM, load_extractor
from lightning_tricks.analysis.generator_scores import GeneratorScores
from lightning_tricks.data import ImageData
from tests.helpers import make_trainer, write_images
from tests.tasks.gans import loader, model

MONITOR = "val/frechet_random_conv"
GARBAGE = {
    "green noise": lambda x: torch.tensor([-0.3, 0, -0.45])[:, None, None] + 0.16 * x.normal_(),
    "white noise": lambda x: x.uniform_(-1, 1),
    "shuffled pixels": lambda x: x.flatten(2)[..., torch.randperm(1024)].view_as(x),
    "flat colour": lambda x: x.mean((2, 3), keepdim=True).expand_as(x),
}


def photos(count):
    """Return random views of a photograph, in [-1, 1]."""
    photo = torch.tensor(load_sample_images().images[0]).permute(2, 0, 1) / 127.5 - 1
    corners = (torch.rand(count, 2) * torch.tensor([427 - 256, 640 - 256])).int().tolist()
    views = torch.stack([photo[:, y : y + 256, x : x + 256] for y, x in corners])
    return torch.nn.functional.avg_pool2d(views, 8)


class Replay:
    noise_size = 1

    def __init__(self, images):
        self.generate = lambda noise, labels: images


def scores(real, fake):
    collected = GeneratorScores(load_extractor(RANDOM))
    collected.update(real, torch.zeros(len(real), dtype=torch.long), Replay(fake), None)
    return collected.compute()


@pytest.mark.parametrize("name", GARBAGE)
def test_garbage_has_no_precision_and_a_larger_distance(name):
    real, other = photos(200).chunk(2)
    good = scores(real, other).by_name
    bad = scores(real, GARBAGE[name](other)).by_name
    assert good["precision"] > 0.6
    assert bad["precision"] < 0.05
    assert bad["recall"] < 0.5 < good["recall"]
    assert bad["frechet"] > good["frechet"]
    assert bad["kernel"] > good["kernel"]


@pytest.mark.parametrize(
    ("count", "names"), [(1, ""), (29, ""), (30, "frechet kernel"), (99, "frechet kernel")]
)
def test_too_few_images_get_no_score(count, names):
    found = scores(*photos(2 * count).chunk(2))
    assert list(found.by_name) == names.split()
    assert ("variety" in found.named(RANDOM)) == bool(names)


@pytest.mark.parametrize("every", [1, 2])
def test_sixty_images_train_and_are_told_once_before_the_first_step(tmp_path, recwarn, every):
    def told():
        return [str(each.message) for each in recwarn if "withheld" in str(each.message)]

    root = write_images(tmp_path / "photos", {"a": 20, "b": 20, "c": 20}, (8, 8))
    before = []
    best = ModelCheckpoint("best", monitor=MONITOR)
    spy = LambdaCallback(on_train_batch_start=lambda *_: before.append(told()))
    trainer = make_trainer(
        max_epochs=2,
        check_val_every_n_epoch=every,
        callbacks=[best, spy],
        enable_checkpointing=True,
    )
    trainer.fit(model(), ImageData(root, 16, val_fraction=0.05, channels=1))
    (message,) = told()
    assert before[0] == [message]
    assert all(part in message for part in ("frechet", "only 3 real", "no best checkpoint"))
    assert MONITOR not in trainer.callback_metrics
    assert not list(Path("best").glob("*"))
    assert best.save_top_k == 1


def test_a_limited_validation_counts_what_it_sees():
    trainer = make_trainer(max_epochs=1, limit_val_batches=2, callbacks=EarlyStopping(MONITOR))
    with pytest.raises(ValueError, match=r"EarlyStopping waits for .* only 24 real"):
        trainer.fit(model(), loader(), loader())
    assert trainer.global_step == 0


def test_a_loader_of_whole_batches_is_counted_when_it_is_scored():
    best = ModelCheckpoint("best", monitor=MONITOR)
    trainer = make_trainer(max_epochs=1, callbacks=best, enable_checkpointing=True)
    with pytest.warns(UserWarning, match="only 48 real"):
        trainer.fit(model(), loader(), DataLoader(list(loader()), None))
    assert Path(best.best_model_path).exists()
