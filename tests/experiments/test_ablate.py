import json
import math
import os
import signal
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from torch.utils.data import DataLoader

import lightning_tricks
from lightning_tricks.callbacks import (
    EMA,
    SWA,
    SWAG,
    FastGeometricEnsemble,
    GradientClipping,
    ScaledRate,
    SnapshotEnsemble,
)
from lightning_tricks.experiments.engine.samples import SampleWatch, are_same
from lightning_tricks.networks import Ensemble
from tests.experiments import projects
from tests.experiments.projects import SEEN, Regressor, fit, train


def ablate(*args, **options):
    return lightning_tricks.ablate(*args, **{"folder": None, "verbose": False} | options)


def verdicts(study):
    return [row["verdict"] for row in study.variants]


def noisy(seed, callbacks, gain=0.0, noise=1.0):
    own = np.random.default_rng([seed, abs(hash((gain, noise)))])
    return {"accuracy": 50 + np.random.normal() + gain + noise * own.normal()}


def test_seeds_are_added_until_each_variant_is_settled():
    gains = {"up": (3, 0.3), "down": (-6, 0.3), "same": (0, 0.3), "open": (0.5, 4.0)}
    variants = {name: {"gain": gain, "noise": noise} for name, (gain, noise) in gains.items()}
    study = ablate(lambda s, c, **k: noisy(s, c, **{"noise": 0.1} | k), variants, margin=1)
    assert verdicts(study) == ["better", "worse", "no gain", "inconclusive"]
    *settled, still_open = study.variants
    assert all(row["seeds"] <= 6 for row in settled)
    assert study.trainings == sum(len(row["values"]) for row in (study.base, *study.variants))
    assert f"about {still_open['seeds_needed']} more seeds" in str(study)
    assert "accuracy (higher is better) of what train returned" in str(study)
    assert not list(Path().iterdir())
    study.write("r.json")
    assert json.loads(Path("r.json").read_text())["variants"][2]["verdict"] == "no gain"
    assert Image.open("r.png").width > 500
    assert "<img" in study._repr_html_()


def test_the_default_margin_is_the_bases_spread_and_budgets_hold():
    study = ablate(noisy, {"a": {"gain": 0.4}}, max_seeds=4)
    assert study.margin == pytest.approx(np.std(study.base["values"], ddof=1))
    assert study.trainings == 8
    with pytest.raises(FloatingPointError, match="no run started within max_time"):
        ablate(noisy, {"a": {"gain": 0.4}}, max_time=0)


def by_hand(seed, callbacks, keeps_best=False, **options):
    """Run without a study, and score the weights that are left or that the checkpoint holds."""
    pl.seed_everything(seed)
    module = Regressor(norm=options.pop("norm", False))
    savers = [ModelCheckpoint(f"by_hand_{seed}", monitor="val_mse")] if keeps_best else []
    trainer = fit(module, [*callbacks, *savers], **options)
    loader = DataLoader(projects.tables()[1], 48)
    path = savers[0].best_model_path if keeps_best else None
    return trainer.validate(module, loader, path, verbose=False)[0]["val_mse"]


@pytest.mark.parametrize(
    "options",
    [{}, {"keeps_best": True}, {"check_val_every_n_epoch": 4}, {"max_steps": 14}],
    ids=str,
)
def test_averages_ride_and_score_as_runs_outside_a_study_do(options):
    def train(seed, callbacks):
        own = dict(options)
        savers = [ModelCheckpoint(monitor="val_mse")] if own.pop("keeps_best", False) else []
        fit(Regressor(), [*callbacks, *savers], **own)

    makers = {"fast": lambda: EMA(0.5), "slow": lambda: EMA(0.7, False), "swa": lambda: SWA(0.3)}
    study = ablate(train, {name: make() for name, make in makers.items()}, seeds=2)
    assert study.trainings == 2
    assert study.base["values"][1] == by_hand(1, [], **options)
    for row, make in zip(study.variants, makers.values(), strict=True):
        assert row["values"][1] == pytest.approx(by_hand(1, [make()], **options), rel=1e-6)
    assert ("best checkpoint" in str(study)) == ("keeps_best" in options)


@pytest.mark.parametrize("keeps_best", [False, True])
def test_riders_with_batch_norm_and_dropout_equal_separate_runs(keeps_best):
    def train(seed, callbacks, alone=False):
        savers = [ModelCheckpoint(monitor="val_mse")] if keeps_best else []
        fit(Regressor(norm=True, dropout=0.2), [*callbacks, *savers])

    tricks = {"swa": SWA(0.3), "swag": SWAG(0.3, rank=2, bn_batches=1)}
    separate = {f"{k} alone": {"callbacks": v, "alone": True} for k, v in tricks.items()}
    study = ablate(train, tricks | separate, seeds=2)
    values = [row["values"] for row in study.variants]
    assert values[:2] == [pytest.approx(row, rel=1e-6) for row in values[2:]]
    assert study.trainings == 6
    assert "swag is judged by the ensemble of SWAG's 30 networks" in str(study)


def stops_early(seed, callbacks):
    fit(Regressor(), [*callbacks, EarlyStopping("val_mse", patience=1)])


def scores_afterwards(seed, callbacks):
    module = Regressor()
    fit(module, callbacks)
    return {"norm_error": module.net[0].weight.norm()}


@pytest.mark.parametrize(
    ("train", "reason"),
    [
        (stops_early, "EarlyStopping"),
        (lambda seed, callbacks: train(seed, callbacks, plateau=True), "ReduceLROnPlateau"),
        (lambda seed, callbacks: fit(Regressor(), [EMA(0.5), *callbacks]), "averages its weights"),
        (scores_afterwards, "after the fit"),
    ],
)
def test_an_average_runs_alone_where_riding_would_give_another_score(train, reason):
    study = ablate(train, {"ema": EMA(0.7)}, seeds=2)
    assert study.trainings == 4
    assert reason in study.notes[0]
    assert study.variants[0]["values"] != study.base["values"]


def test_an_ensemble_is_judged_as_one():
    study = ablate(train, {"snapshots": SnapshotEnsemble(3, directory=None)}, seeds=2)
    files = sorted(Path("snapshots").glob("*.safetensors"))
    features, targets = projects.tables()[1].tensors
    outputs = Ensemble.from_files(Regressor(), files).outputs(features)
    assert len(files) == 3
    expected = (outputs.mean(0) - targets).square().mean()
    assert study.variants[0]["values"][0] == pytest.approx(float(expected), rel=1e-5)


class Forgetful(Regressor):
    def __init__(self):
        super().__init__()
        self._noise = np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self._noise.uniform(0.5, 1.5)


@pytest.mark.parametrize(
    "trick", [FastGeometricEnsemble(0.7, cycles=2), SWA(0.8, lr=0.01)], ids=["fge", "swa"]
)
@pytest.mark.parametrize("kind", [Regressor, Forgetful])
def test_a_late_trick_branches_off_and_scores_as_a_separate_run(trick, kind):
    def train(seed, callbacks, alone=False):
        module = Regressor(dropout=0.2, norm=True) if kind is Regressor else kind()
        fit(module, [*callbacks, ModelCheckpoint()], max_epochs=10)

    steps = SEEN["steps"]
    study = ablate(train, {"late": trick, "whole": {"callbacks": trick, "alone": True}}, seeds=2)
    assert study.variants[0]["values"] == study.variants[1]["values"] != study.base["values"]
    if kind is Forgetful:
        assert "state that a checkpoint does not hold" in study.notes[0]
        assert study.trainings == 7
    elif isinstance(trick, FastGeometricEnsemble):
        assert SEEN["steps"] - steps == 2 * 3 * (10 + 10 + 4)
    else:
        assert (study.trainings, study.notes) == (6, [])


@pytest.mark.parametrize("variant", [{"dropout": 0.5}, {"width": 5}, {"noisy": True}], ids=str)
def test_variants_see_the_same_batches(variant):
    batches = []
    weights = []

    class Spy(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batches[-1].append(batch[1].tolist())

    class Drawing(pl.Callback):
        def on_train_epoch_start(self, *_):
            torch.rand(3)

    def train(seed, callbacks, noisy=False, **settings):
        module = Regressor(**settings)
        batches.append([])
        weights.append(module.net[0].weight.detach().clone()[:5])
        fit(module, [Spy(), *[Drawing()] * noisy, *callbacks], max_epochs=3)

    ablate(train, {"other": variant}, seeds=2)
    assert batches[0] == batches[1] != batches[2] == batches[3]
    assert weights[0].equal(weights[1])


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_a_run_leaves_shared_objects_as_it_found_them(kind):
    config = {"model": kind(lr=0.05)}
    network = Regressor().net
    stopper = EarlyStopping("val_mse", patience=1)

    def sloppy(seed, callbacks, **settings):
        options = config["model"] if kind is dict else vars(config["model"])
        options.update(settings)
        module = Regressor(options["lr"])
        module.net = network
        fit(module, [*callbacks, stopper])

    study = ablate(sloppy, {"slow": {"lr": 0.001}, "same": {"idle": True}}, seeds=2)
    assert study.variants[0]["values"] != study.base["values"] == study.variants[1]["values"]
    assert config == {"model": kind(lr=0.05)}


def test_a_cross_validation_may_copy_the_callbacks():
    def crossed(seed, callbacks):
        trainers = [fit(Regressor(), deepcopy(callbacks), split) for split in (0, 1)]
        return {"mean_mse": sum(trainer.callback_metrics["val_mse"] for trainer in trainers) / 2}

    study = ablate(crossed, {"ema": EMA(0.5)}, seeds=2)
    assert study.trainings == 4
    assert study.variants[0]["values"] != study.base["values"]


def pinned(seed, callbacks, **settings):
    pl.seed_everything(42)
    train(seed, callbacks, **settings)


@pytest.mark.parametrize(
    ("train", "variant", "flaw"),
    [
        (pinned, {"width": 7}, "do not vary with the seed"),
        (lambda seed, callbacks, x=0: {"loss": x}, {"x": -1}, "do not vary with the seed"),
        (train, {"split": 1}, "other validation samples"),
    ],
)
def test_scores_that_do_not_compare_get_no_verdict(train, variant, flaw):
    study = ablate(train, {"other": variant})
    assert verdicts(study) == ["inconclusive"]
    assert math.isnan(study.variants[0]["low"])
    assert flaw in str(study)
    assert study.trainings == 6


def test_samples_are_known_by_their_values_or_by_labels_that_tell():
    def summary(features, labels, size):
        watch = SampleWatch()
        for batch in zip(features.split(size), labels.split(size), strict=True):
            watch.add(batch, 0)
        return watch.summary()

    features = torch.randn(200, 3)
    labels = torch.randint(10, (200,))
    order = torch.randperm(200)
    first = summary(features, labels, 32)
    assert are_same(first, summary(features[order], labels[order], 50))
    assert are_same(first, summary(2 * features, labels, 50))
    assert not are_same(first, summary(features[:150], labels[:150], 32))
    for regular in labels.sort()[0], torch.arange(200) % 10:
        assert not are_same(summary(features, regular, 32), summary(2 * features, regular, 32))


def test_divergence_is_a_result():
    study = ablate(train, {"far": {"lr": 1e20}})
    assert verdicts(study) == ["worse"]
    assert study.variants[0]["diverged"] == 5


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("val_mape", "min"),
        ("val_auroc", "max"),
        ("neg_mse", None),
        ("1-acc", None),
        ("top1-acc", "max"),
        ("x", None),
    ],
)
def test_no_direction_is_guessed(name, mode):
    def scored(seed, callbacks, x=0):
        return {name: x + np.random.rand()}

    if mode:
        assert ablate(scored, {"a": {"x": 1}}, seeds=2).mode == mode
    else:
        with pytest.raises(ValueError, match=f"Is more of {name} better"):
            ablate(scored, {"a": {"x": 1}})


class Accurate(Regressor):
    def validation_step(self, batch, batch_idx):
        self.log("val_acc", (self(batch[0]).sign() == batch[1].sign()).float().mean())


class OwnClipping(Regressor):
    def configure_callbacks(self):
        return [GradientClipping(5.0)]


@pytest.mark.parametrize(
    ("train", "variant", "message"),
    [
        (lambda seed, callbacks: fit(Regressor(), []) and 1.0, EMA(), "Hand them on"),
        (lambda seed, callbacks: None, {}, "return the score"),
        (lambda s, c: fit(OwnClipping(), c), GradientClipping(1.0), "configure_callbacks"),
        (lambda s, c: fit(Accurate(), [*c, ModelCheckpoint(monitor="val_acc")]), EMA(), "'min'"),
        (lambda seed, callbacks: 1.0, {"lr": 1}, "unexpected keyword argument 'lr'"),
        (lambda s, c: [fit(Regressor(), c), fit(Regressor(), [])], {}, "went on after"),
        (train, EMA, "A variant is a callback such as EMA"),
    ],
)
def test_mistakes_are_named(train, variant, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ablate(train, {"other": variant}, seeds=2, mode=None if "min" in message else "min")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("hook", ["setup", "on_train_batch_end", "on_validation_end", "on_fit_end"])
def test_a_signal_stops_the_study_and_the_cut_run_does_not_count(number, hook, monkeypatch):
    class Signalling(pl.Callback):
        pass

    def send(*_, **__):
        if SEEN["calls"] == int(os.environ["SIGNAL_AT"]):
            os.kill(os.getpid(), number)

    def careless(seed, callbacks, **settings):
        SEEN["calls"] += 1
        try:
            fit(Regressor(**settings), [*callbacks, Signalling()], max_epochs=2)
        except BaseException:
            return

    setattr(Signalling, hook, send)
    monkeypatch.setenv("SIGNAL_AT", str(SEEN["calls"] + 3))
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        ablate(careless, {"slow": {"lr": 0.01}}, seeds=2, folder="study")
    assert signal.getsignal(number) == handler
    assert ablate(careless, {"slow": {"lr": 0.01}}, seeds=2, folder="study").trainings == 2


def test_a_search_confirms_its_winners_on_fresh_seeds():
    def timid(seed, callbacks):
        module = Regressor(lr=0.002)
        # The same start for every seed, which then only orders the data.
        module.load_state_dict(start)
        fit(module, callbacks, max_epochs=2)

    start = Regressor().state_dict() | {"net.4.bias": torch.tensor([5.0])}
    study = ablate(timid, max_seeds=6)
    assert len(study.variants) == 7
    assert not set(study.seeds) & set(study.confirmation.seeds)
    assert study.lines[0] == "from lightning_tricks.callbacks import ScaledRate"
    assert "ScaledRate(factor=3.0)" in study.lines[1]


@pytest.mark.parametrize("plateau", [False, True])
def test_a_scaled_rate_is_the_same_run_at_that_rate(plateau):
    def weights(lr, callbacks):
        pl.seed_everything(0)
        module = Regressor(lr, plateau=plateau)
        fit(module, callbacks)
        return module.net[0].weight

    torch.testing.assert_close(weights(0.05, [ScaledRate(4)]), weights(0.2, []))


def test_a_cosine_rate_is_torchs():
    class Annealed(Regressor):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    modules = []
    for kind, callbacks in (Annealed, []), (Regressor, [ScaledRate(decay="cosine")]):
        pl.seed_everything(0)
        modules.append(kind())
        fit(modules[-1], callbacks)
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict())
