"""The arguments that may be `auto`, and the random crop."""

import numpy as np
import pytest
import torch

from lightning_tricks.data import ImageData
from lightning_tricks.data.batch_augmentation import random_crop
from lightning_tricks.data.detection.boxed import BOX, BoxedImages
from lightning_tricks.data.detection.sizing import side_for
from lightning_tricks.data.folders import input_images
from tests.helpers import write_images


def test_a_crop_lies_inside_unmirrored_and_shows_at_least_its_share():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 64)
    image = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij"))
    crops = random_crop(image.expand(500, -1, -1, -1), 0.5)
    extents = crops[:, :, -1, -1] - crops[:, :, 0, 0]
    areas = extents.prod(1)
    assert 0.48 < areas.min() < 0.52
    assert areas.max() > 0.95
    assert (crops[:, 0].diff(dim=1) > 0).all()
    assert (crops[:, 1].diff(dim=2) > 0).all()


def test_only_training_batches_are_cropped_and_the_probes_sample_is_plain():
    plain = ImageData("digits", batch_size=2000)
    cropped = ImageData("digits", batch_size=2000, crop="auto")

    def total(batches):
        return float(sum(images.double().square().sum() for images, _ in batches))

    expected = total(plain.train_dataloader())
    assert total(cropped.unaugmented_batches(5000)) == pytest.approx(expected)
    assert total(cropped.train_dataloader()) != pytest.approx(expected, rel=0.01)
    assert total(cropped.val_dataloader()) == total(plain.val_dataloader())


@pytest.mark.parametrize(("pixels", "side"), [(500, 224), (100, 320), (5, 480)])
def test_the_canvas_gives_small_objects_thirty_pixels_within_its_limits(pixels, side):
    boxes = np.zeros(20, BOX)
    boxes["boxes"][:, 2:] = 600
    boxes["boxes"][:4, 2:] = pixels
    sizes = np.array([[600, 1000]] * 20)
    assert side_for(BoxedImages.of(np.zeros(20), sizes, np.arange(20), boxes, ["a"])) == side


@pytest.mark.parametrize("seed", range(4))
def test_a_small_set_gets_its_validation_share_exactly(tmp_path, seed):
    write_images(tmp_path / "photos", {"a": 40, "b": 35})
    data = ImageData(tmp_path / "photos", val_fraction="auto", split_seed=seed)
    assert len(data.image_names("val")) == 15


def test_a_class_that_nothing_validates_is_named(tmp_path):
    write_images(tmp_path / "photos", {"a": 40, "b": 35, "rare": 1})
    with pytest.warns(UserWarning, match=r"(?s)without a validation image.*rare"):
        ImageData(tmp_path / "photos", val_fraction="auto").setup("fit")


def test_a_video_among_the_images_is_named(tmp_path):
    write_images(tmp_path / "photos", {"a": 2})
    (tmp_path / "photos/clip.MP4").touch()
    with pytest.warns(UserWarning, match=r"1 video.*clip\.MP4"):
        assert len(input_images(tmp_path / "photos")) == 2
