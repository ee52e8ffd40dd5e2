import itertools
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_tricks.callbacks import EMA, AverageHistory
from lightning_tricks.callbacks.averaging.stored_history import StoredHistory
from lightning_tricks.callbacks.rehearsal import rehearse
from tests.callbacks import toys
from tests.callbacks.scenarios import assert_statistics_fit
from tests.callbacks.subjects import assert_same, exponential, mean
from tests.callbacks.toys import Toy, fit, weights

KEY = "AverageHistory()"


def noisy():
    return torch.utils.data.DataLoader(list(zip(toys.X, toys.Y, strict=True)), 2, shuffle=True)


def distance(first, second):
    return sum((first[name] - second[name]).square().sum() for name in second).sqrt()


def assert_rebuilds(history, batches, decays=(0.8, 0.95, 0.99, 0.9999), starts=(0, 0.3, 0.9, 2)):
    path = [state for _, state in batches]
    pairs = [(history.ema(d), exponential(path, itertools.repeat(d))) for d in decays]
    for start in starts:
        late = [state for epoch, state in batches if epoch >= start]
        fraction = path[int(start * len(path)) :]
        pairs.append((history.swa(start), mean(late if isinstance(start, int) else fraction)))
    errors = [distance(found, true) / distance(path[-1], true) for found, true in pairs]
    assert max(errors) < 0.05, errors


class StopsAt(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 299


@pytest.mark.parametrize(
    ("every", "stopper", "options"),
    [
        (1000, None, {"max_epochs": 20}),
        (1000, None, {"max_epochs": -1, "max_steps": 150, "accumulate_grad_batches": 1}),
        (1000, pl.callbacks.EarlyStopping("peak", patience=9, mode="max"), {"max_epochs": -1}),
        (None, StopsAt(), {"max_epochs": -1}),
    ],
)
def test_any_average_is_rebuilt_however_the_run_ends(every, stopper, options):
    history = AverageHistory(every=every)
    run = fit([history, *filter(None, [stopper])], data=noisy(), val=True, **options)
    assert_rebuilds(history, run.recorder.batches)
    assert list(history.ema(0.9)) == list(weights(run.module))
    assert len(list(Path("history_0").glob("*.safetensors"))) <= 25


def test_a_moved_run_resumes_from_an_earlier_checkpoint_and_keeps_its_files():
    first = fit([AverageHistory(), toys.every_epoch("a/ckpt")], max_epochs=30, default_root_dir="a")
    shutil.move("a", "b")
    before = {path: path.read_bytes() for path in Path("b/history_0").iterdir()}
    history = AverageHistory()
    options = {"max_epochs": 30, "default_root_dir": "b", "ckpt_path": "b/ckpt/epoch=9.ckpt"}
    second = fit([history], data=toys.loader(shuffle=True), **options)
    assert_rebuilds(history, first.recorder.batches[:40] + second.recorder.batches)
    assert {path: path.read_bytes() for path in Path("b/history_0").iterdir()} == before


def test_a_checkpoint_gives_a_sweep_whose_averages_get_their_statistics():
    ema = EMA(0.9, warmup=False)
    run = fit([AverageHistory(), ema, toys.every_epoch()], Toy(nn.BatchNorm1d), max_epochs=12)
    path = "epochs/epoch=11.ckpt"
    sweep = StoredHistory(torch.load(path)["callbacks"][KEY], path).sweep()
    assert "SWA(start=0.5, every=1)" in sweep
    module = Toy(nn.BatchNorm1d)
    rehearse(module, toys.loader(), "32-true", lambda _: sweep[ema.label].load(module))
    assert_same(weights(module), weights(run.module), 2e-3)
    assert_statistics_fit(module.state_dict())


@pytest.mark.parametrize(
    "forged", [{"folder": "../history_0"}, {"token": "../x"}, {"marks": ["x"]}]
)
def test_a_checkpoint_cannot_name_other_files(forged):
    fit([history := AverageHistory()])
    with pytest.raises(ValueError, match="never writes"):
        StoredHistory(history.state_dict() | forged, "checkpoints/last.ckpt")


def test_runs_in_one_folder_keep_apart_and_take_no_strangers_files():
    first, second = AverageHistory(), AverageHistory()
    runs = fit([first]), fit([second], data=noisy())
    for history, run in zip((first, second), runs, strict=True):
        assert_rebuilds(history, run.recorder.batches)
    shutil.rmtree("history_0")
    shutil.move("history_1", "history_0")
    with pytest.raises(FileNotFoundError, match="history_0"):
        StoredHistory(first.state_dict(), "last.ckpt").ema(0.9)


def test_a_remote_run_folder_works(tmp_path):
    root, history = f"memory://{tmp_path.name}", AverageHistory()
    first = fit([AverageHistory(), toys.every_epoch(f"{root}/ckpt")], default_root_dir=root)
    fit([history], default_root_dir=root, ckpt_path=f"{root}/ckpt/epoch=1.ckpt")
    assert_rebuilds(history, first.recorder.batches)
    assert not list(tmp_path.iterdir())


def test_an_average_that_is_too_short_for_the_history_says_so():
    fit([history := AverageHistory(every=1000), StopsAt()], data=noisy(), max_epochs=-1)
    with pytest.warns(UserWarning, match="too coarse"):
        history.ema(0.5)
