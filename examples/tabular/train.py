"""Average from the plateau on, choose the best weights, and put error bars on predictions."""

from types import SimpleNamespace

import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from examples.tabular.project import Diabetes, Regressor
from lightning_tricks import Run, compare
from lightning_tricks.callbacks import EMA, SWAG, AverageHistory, LearningCurves, SideBySide


def fit(model: Regressor, data: Diabetes, tricks: list[Callback]) -> Trainer:
    # Without a monitor the checkpoint is the last one, which holds the finished averages.
    callbacks = [EarlyStopping("val_loss", patience=12), ModelCheckpoint(), *tricks]
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=60,
        callbacks=callbacks,
        logger=CSVLogger("runs", name="tabular"),
        log_every_n_steps=5,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    return trainer


def main() -> SimpleNamespace:
    seed_everything(0)
    model = Regressor()
    data = Diabetes()
    # SWAG is listed after EMA, so it is the average that validation and checkpoints get.
    averagers = [EMA(0.8, start="plateau"), SWAG(start="plateau", rank=5)]
    trainer = fit(model, data, [*averagers, AverageHistory(), SideBySide(), LearningCurves()])

    # The history's averages need the training data for their BatchNorm statistics.
    run = Run.open(trainer.log_dir, model=Regressor(), data=data)
    table = compare(run, data.val_dataloader(), metric="val_loss")
    print(table)
    features, _ = data.val_set.tensors
    with run.using(table.best), torch.no_grad():
        prediction = run.model(features)
    print(f"First patient, by {table.best}: {prediction[0]:.2f}")

    # The checkpoint is enough to draw networks from SWAG's Gaussian later.
    checkpoint = trainer.checkpoint_callback.best_model_path
    swag = SWAG.from_checkpoint(checkpoint, Regressor(), data.train_dataloader())
    mean, spread = swag.mean_and_spread(data.val_dataloader(), samples=20)
    print(f"First patient, by SWAG's samples: {mean[0]:.2f} ± {spread[0]:.2f}")
    return SimpleNamespace(
        trainer=trainer,
        run=run,
        table=table,
        prediction=prediction,
        mean=mean,
        spread=spread,
    )


if __name__ == "__main__":
    main()
