"""Fine-tune LoRA adapters for one epoch, twice, and see whether averages or a soup help."""

from copy import deepcopy
from types import SimpleNamespace

from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from examples.language_model.project import LanguageModel, counting, tiny_gpt2, with_lora
from lightning_tricks import Run, compare
from lightning_tricks.callbacks import (
    EMA,
    SWA,
    GradientClipping,
    LearningCurves,
    SideBySide,
    SignalPropagationPlot,
)


def pretrain() -> nn.Module:
    """Return a GPT-2 that counts by one, in place of a downloaded model."""
    base = tiny_gpt2()
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(base, lr=0.003), counting(stride=1, size=1280, seed=0))
    return base


def fine_tune(network: nn.Module, seed: int) -> Run:
    seed_everything(seed)
    model = LanguageModel(deepcopy(network))
    # In a run of one epoch, SWA averages every step of the second half.
    averagers = [SWA(start=0.5), EMA(0.9)]
    monitors = [SideBySide(), LearningCurves(), SignalPropagationPlot()]
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=0.25,
        callbacks=[GradientClipping(1.0), *averagers, *monitors],
        logger=CSVLogger("runs", name="language_model"),
        log_every_n_steps=5,
        enable_progress_bar=False,
    )
    train_loader = counting(stride=3, size=1600, seed=1, shuffle=True)
    trainer.fit(model, train_loader, counting(stride=3, size=160, seed=2))
    # Each run gets a module of its own, since the weights are loaded into it.
    return Run.open(trainer.log_dir, model=model)


def main() -> SimpleNamespace:
    seed_everything(0)
    # A soup averages weights, so both runs start from the same adapters.
    network = with_lora(pretrain())
    runs = [fine_tune(network, seed) for seed in (1, 2)]
    val_loader = counting(stride=3, size=160, seed=2)
    table = compare(runs, val_loader, metric="val_loss")
    print(table)
    return SimpleNamespace(network=network, runs=runs, table=table, val_loader=val_loader)


if __name__ == "__main__":
    main()
