import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from lightning_tricks.callbacks import ExecutionRates
from lightning_tricks.cli import main
from lightning_tricks.data import ImageData
from lightning_tricks.networks import AdaNet, ResNet
from lightning_tricks.tasks import AdaNetClassifier
from tests.callbacks import discovered, toys
from tests.helpers import make_trainer, run_python

RUN = Path("runs/adanet-digits/version_0")
ADAM = partial(torch.optim.AdamW, lr=0.01)


def model(target_rate=0.5, **options):
    return AdaNetClassifier(AdaNet(14, in_channels=1), target_rate, optimizer=ADAM, **options)


def summary(folder=RUN):
    return json.loads((Path(folder) / "summary.json").read_text())


@pytest.mark.parametrize("rate", [0.4, 0.8])
def test_the_recipe_meets_its_target_at_inference(rate):
    main(f"fit -c adanet/digits --model.target_rate {rate}".split())
    assert summary()["val/accuracy"] >= 0.95
    assert summary()["val/execution_rate"] == pytest.approx(rate, abs=0.05)
    figures = {path.stem for path in RUN.glob("figures/*.png")}
    assert {"execution_by_class", "execution_by_epoch", "blocks_used"} < figures

    main(["robustness", str(RUN), "--strengths", "0", "32"])
    (result,) = json.loads((RUN / "robustness.json").read_text()).values()
    assert result["accuracy"][0] == pytest.approx(summary()["val/accuracy"], abs=0.01)
    assert result["accuracy"][1] < result["accuracy"][0] - 0.1
    assert sum(result["execution_rates"][0]) / 9 == pytest.approx(rate, abs=0.05)
    with pytest.raises(SystemExit, match="target_rate differs"):
        main(f"validate --ckpt_path {RUN}/checkpoints/last.ckpt --model.target_rate 0.6".split())


def test_each_layer_meets_its_own_target_and_flops_are_those_executed():
    targets, rates = [1, 0.3, 0.9, 0.5, 1, 0.6], ExecutionRates()
    module, data = model(targets), ImageData(val_fraction=0.3)
    trainer = make_trainer(max_epochs=3, callbacks=rates)
    trainer.fit(module, data)
    assert rates.history[3] == pytest.approx(targets, abs=0.08)
    assert rates.history[3][0] == rates.history[3][4] == 1

    images = torch.cat([images for images, _ in data.val_dataloader()])
    with FlopCounterMode(display=False) as counter:
        module.eval()(images)
    expected = counter.get_total_flops() / len(images) / 1e9
    assert trainer.callback_metrics["val/gflops"].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", sorted(set(discovered.NAMES) - {"SampleGrid"}))
def test_it_works_with_every_callback_and_reloads_to_the_logged_scores(name):
    callback = discovered.build(name, leave_out="blocks")
    data, options = ImageData(val_fraction=0.2), {"precision": "bf16-mixed"}
    trainer = make_trainer(
        max_epochs=2,
        limit_train_batches=8,
        callbacks=[callback, toys.every_epoch()],
        enable_checkpointing=True,
        **options,
    )
    trainer.fit(model(), data)
    logged = {k: v.item() for k, v in trainer.callback_metrics.items() if k.startswith("val/")}
    logged = {k: v for k, v in logged.items() if not k.endswith("/raw")}
    assert logged["val/execution_rate"] == pytest.approx(0.5, abs=0.05)
    loaded = AdaNetClassifier.load_from_checkpoint("epochs/epoch=1.ckpt")
    assert make_trainer(**options).validate(loaded, data, verbose=False)[0] == pytest.approx(logged)


def test_a_last_batch_of_one_trains_and_gates_learn_more_slowly():
    samples = [(torch.randn(1, 8, 8), index % 3) for index in range(9)]
    module, trainer = model(gate_lr_factor=0.1), make_trainer(max_epochs=1)
    trainer.fit(module, DataLoader(samples, 4))
    rates = {
        p: group["lr"] for group in trainer.optimizers[0].param_groups for p in group["params"]
    }
    for name, parameter in module.named_parameters():
        assert rates[parameter] == pytest.approx(0.001 if ".gate." in name else 0.01)
        assert parameter.isfinite().all()
    assert trainer.global_step == 3


def test_a_dead_gate_is_named():
    module = model()
    module.network.blocks[2].gate.decide.bias.data = torch.tensor([20.0, 0.0])
    with pytest.warns(UserWarning, match=r"Dead gates.*: blocks\.2\.gate \(never open\)\."):
        make_trainer(max_steps=2).fit(module, ImageData())


def test_plain_ddp_trains_with_forced_gates_and_scores_as_one_process():
    flags = "--trainer.accelerator cpu --trainer.precision 32"
    command = (
        f"fit -c adanet/digits -c tricks/swa {flags} --trainer.max_epochs 2 --trainer.devices 2"
    )
    targets = ["--model.target_rate", str([1, 0.5, 0.5] * 3)]
    run_python("-m", "lightning_tricks", *command.split(), "--trainer.strategy=ddp", *targets)
    main(f"validate --ckpt_path {RUN}/checkpoints/last.ckpt {flags}".split())
    alone = summary("runs/adanet-digits-validate/version_0")
    del alone["seconds"]
    assert {name: summary()[name] for name in alone} == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model(0), "target_rate must be"),
        (lambda: model([0.5, 0.5]), "or 6 of them"),
        (lambda: AdaNetClassifier(ResNet([1])), "has no gates"),
        (lambda: AdaNet(21), r"6n \+ 2"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
