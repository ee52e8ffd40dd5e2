"""Get per-pixel uncertainty from snapshots and from SWAG, and resume a run exactly."""

from types import SimpleNamespace

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from examples.segmentation.project import Segmenter, UNet, shapes
from lightning_tricks import Run, compare
from lightning_tricks.callbacks import (
    SWAG,
    ExactResume,
    GradientClipping,
    LearningCurves,
    SignalPropagationPlot,
    SnapshotEnsemble,
)
from lightning_tricks.networks import Ensemble


def fit(tricks: list[Callback], resume: str | None = None) -> Trainer:
    seed_everything(0)
    checkpoints = ModelCheckpoint(filename="{epoch}", save_top_k=-1, save_last=True)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=9,
        callbacks=[GradientClipping(1.0), ExactResume(), LearningCurves(), *tricks, checkpoints],
        logger=CSVLogger("runs", name="segmentation"),
        log_every_n_steps=4,
        enable_progress_bar=False,
    )
    train_loader = shapes(128, seed=0, shuffle=True)
    trainer.fit(Segmenter(), train_loader, shapes(64, seed=1), ckpt_path=resume)
    return trainer


def main() -> SimpleNamespace:
    val_loader = shapes(64, seed=1)
    images, _ = next(iter(val_loader))

    snapshots = SnapshotEnsemble(cycles=3)
    # A U-Net has no residual blocks to find, so the plot is told which to show.
    signals = SignalPropagationPlot(blocks=["net.down", "net.middle.?", "net.up"])
    trainer = fit([snapshots, signals])
    run = Run.open(trainer.log_dir, model=Segmenter())
    table = compare(run, val_loader, metric="val_iou")
    print(table)

    # One logit per pixel looks like a regression, so the ensemble is told what it is.
    ensemble = Ensemble.from_files(UNet(), snapshots.members, kind="binary_logits")
    ensemble_probabilities = ensemble.predict(images)

    # SWAG sees the loss in training, and so needs no `kind`.
    swag = SWAG(start=4, rank=4)
    whole = fit([swag])
    swag_probabilities = swag.predict(val_loader, samples=8)
    logits = swag.outputs(val_loader, samples=8)
    votes = (logits > 0).float().mean(0)
    disputed = (votes > 0) & (votes < 1)
    print(f"SWAG's samples disagree on {disputed.float().mean():.1%} of the pixels.")

    # As after a crash: the resumed run ends on the weights of the whole one.
    checkpoint = f"{whole.log_dir}/checkpoints/epoch=5.ckpt"
    resumed = fit([SWAG(start=4, rank=4)], resume=checkpoint)
    return SimpleNamespace(
        run=run,
        table=table,
        members=snapshots.members,
        ensemble_probabilities=ensemble_probabilities,
        swag_probabilities=swag_probabilities,
        logits=logits,
        whole=whole,
        resumed=resumed,
    )


if __name__ == "__main__":
    main()
