from pathlib import Path

import pytest

from lightning_tricks.cli import main

EMA = "--trainer.callbacks+=lightning_tricks.callbacks.EMA"


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--model.label_smothing 0.1", "Did you mean --model.label_smoothing?"),
        ("--data.batchsize 3", "Did you mean --data.batch_size?"),
        ("--model.network.dpth 3", "Did you mean --model.network.depth?"),
        ("--model.optimizer.wieght_decay 3", "Did you mean --model.optimizer.weight_decay?"),
        (f"{EMA} --trainer.callbacks.decya 1", "Did you mean --trainer.callbacks.decay?"),
        ("--trainer.max_epocs 3", "Did you mean --trainer.max_epochs?"),
        ("--modle.mixup 1", "Did you mean --model.mixup?"),
        ("--model.network NFResnet", "Did you mean lightning_tricks.networks.NFResNet?"),
        ("--trainer.callbacks+=EMAA", "Did you mean lightning_tricks.callbacks.EMA?"),
        ("--data.batch_size x", "--data.batch_size takes int, not x."),
        (
            "--model.network.stem tiny",
            "takes Literal['imagenet', 'small', 'patch', 'whitened'], not tiny.",
        ),
        (f"{EMA} --trainer.callbacks.qq 1", "serve, buffers, bn_batches."),
        ("-c typo.yaml", "Did you mean --model.mixup?"),
    ],
)
def test_a_typo_gets_one_line_that_helps(flags, ending):
    Path("typo.yaml").write_text("model: {init_args: {mixpu: 1}}")
    with pytest.raises(SystemExit) as stop:
        main(["fit", "-c", "nf_resnet/digits", *flags.split()])
    assert str(stop.value).endswith(ending)
    assert "\n" not in str(stop.value)
