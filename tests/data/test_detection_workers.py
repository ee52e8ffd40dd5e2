import pytest
import torch

from lightning_tricks.data import DetectionData


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked_persist_and_give_the_same_batches(method):
    # These 2,048 images, held in memory, are more than the descriptors that a forkserver can pass.
    options = {"image_size": 96, "batch_size": 128, "augmentation": None}
    plain = DetectionData(**options, num_workers=0)
    loader = DetectionData(**options, num_workers=1).train_dataloader()
    loader.multiprocessing_context = method
    processes = set()
    for _ in range(2):
        images, targets = next(iter(loader))
        processes.add(loader._iterator._workers[0].pid)
    assert len(processes) == 1
    assert next(iter(loader._pool))[0].dtype == torch.uint8
    assert not any(values.is_shared() for target in targets for values in target.values())

    expected = {}
    for image, target in zip(*plain.dataset("train").__getitems__(range(2048)), strict=True):
        expected[str(target["boxes"].tolist())] = image, target
    for image, target in zip(images, targets, strict=True):
        torch.testing.assert_close((image, target), expected[str(target["boxes"].tolist())])


def test_validation_images_do_not_depend_on_the_workers():
    loaders = (DetectionData(image_size=64, num_workers=n).val_dataloader() for n in (0, 1))
    torch.testing.assert_close(*map(list, loaders), rtol=0, atol=0)
