import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from lightning_tricks.data import ImageData, ResumableLoader, sources
from lightning_tricks.tasks import Classifier
from tests.callbacks import toys
from tests.data import two_ranks
from tests.helpers import make_trainer, run_on_two_ranks, run_python, write_images


class Draws(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, torch.randint(10**6, ()), np.random.randint(10**6)])


class NoteProcess(v2.Transform):
    def forward(self, image):
        with open("processes.txt", "a") as file:  # noqa: PTH123
            print(os.getpid(), file=file)
        return image


def streamed(root, **options):
    defaults = {"batch_size": 4, "val_fraction": 0.3, "memory_limit_gb": 0, "num_workers": 1}
    return ImageData(root, **defaults | options)


def test_a_batch_depends_neither_on_its_worker_nor_on_another_pass():
    def epochs(workers, interrupt):
        torch.manual_seed(0)
        loader = ResumableLoader(Draws(), 2, True, num_workers=workers, persistent_workers=True)
        batches = []
        for _ in range(2):
            for batch in loader:
                batches.append(batch)
                if interrupt:
                    with torch.random.fork_rng():
                        next(iter(loader))
        return torch.cat(batches)

    drawn = epochs(1, interrupt=False)
    assert torch.equal(drawn, epochs(2, interrupt=True))
    assert drawn[:, 1:].unique().numel() == 32


def test_workers_persist_and_a_resume_is_exact(tmp_path):
    root = write_images(tmp_path / "set", {"a": 12, "b": 12})

    def fit(*callbacks, path=None, workers=1):
        steps = [NoteProcess(), v2.RandomRotation(40)]
        data = streamed(root, train_transforms=steps, shift=0.2, flip=True, num_workers=workers)
        model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(432, 2)))
        trainer = make_trainer(
            max_epochs=3, callbacks=list(callbacks), enable_checkpointing=bool(callbacks)
        )
        trainer.fit(model, data, ckpt_path=path)
        return model.state_dict()

    expected = fit(toys.every_step())
    assert len(set((tmp_path / "processes.txt").read_text().split()) - {str(os.getpid())}) == 1
    torch.testing.assert_close(fit(path="steps/step=6.ckpt"), expected, rtol=0, atol=0)
    with pytest.warns(UserWarning, match="another number of workers"):
        fit(path="steps/step=6.ckpt", workers=0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_send_bytes_under_each_start_method(tmp_path, method):
    write_images(tmp_path, {"a": 10, "b": 10})
    data = streamed(tmp_path, eval_transforms=[v2.CenterCrop(8)])
    loader = data.val_dataloader()
    loader.multiprocessing_context = method
    batches = list(loader)
    assert next(iter(loader._pool))[0].dtype == torch.uint8
    assert not any(tensor.is_shared() for batch in batches for tensor in batch)
    # Whoever remakes a loader from its `collate_fn` gets whole batches too.
    plain = DataLoader(loader.dataset, 4, collate_fn=loader.collate_fn)
    torch.testing.assert_close(batches, list(plain))


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are spawned.")
def test_a_script_with_a_lambda_and_no_main_guard_runs_once(tmp_path):
    write_images(tmp_path / "set", {"a": 4, "b": 4})
    (tmp_path / "script.py").write_text(
        "from lightning_tricks.data import ImageData\n"
        "steps = [lambda image: image.flip(-1)]\n"
        "data = ImageData('set', train_transforms=steps, val_fraction=0, num_workers=1)\n"
        "print('images:', sum(len(labels) for _, labels in data.train_dataloader()))\n"
    )
    printed = run_python("script.py")
    assert [line for line in printed.splitlines() if "images:" in line] == ["images: 8"]


def test_a_file_that_was_not_verified_costs_one_image(tmp_path):
    write_images(tmp_path, {"a": 2, "b": 1})
    (tmp_path / "b/empty.png").touch()
    data = streamed(tmp_path, verify=False, num_workers=0, val_fraction=0)
    with pytest.warns(UserWarning, match=r"empty\.png"):
        ((_, labels),) = data.train_dataloader()
    assert sorted(labels.tolist()) == [0, 0, 1]


def test_ranks_download_one_after_the_other(tmp_path, monkeypatch):
    inside = threading.Barrier(2)
    met = []

    def download(folder, train, download):
        try:
            met.append(inside.wait(timeout=0.2))
        except threading.BrokenBarrierError:
            return SimpleNamespace(data=np.zeros((1, 2, 2)), targets=[0], classes=["a"])

    monkeypatch.setitem(sources.TORCHVISION_SETS, "mnist", download)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: sources.read_torchvision("mnist", "train", tmp_path), range(2)))
    assert not met


def test_two_ranks_score_like_one_and_predict_a_single_image(tmp_path):
    write_images(tmp_path / "set", {"train/a": 2, "train/b": 2, "val/a": 4, "val/b": 3})
    run_on_two_ranks("tests.data.two_ranks", tmp_path)
    (expected,) = make_trainer().validate(two_ranks.model(), two_ranks.data(), verbose=False)
    assert torch.load("1.pt")[0] == pytest.approx(expected)
    assert len((tmp_path / "one.csv").read_text().splitlines()) == 2
