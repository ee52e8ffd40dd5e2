import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_tricks.callbacks import SignalPropagationPlot
from lightning_tricks.networks import ResNet
from tests.callbacks import toys
from tests.callbacks.transformers_toys import Wrapper, bert, gpt2, loader_for, vit
from tests.helpers import make_trainer


def fit(namespace=pl, **options):
    class Theirs(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = ResNet([2], 3, widths=[8], stem_width=4, dropout=0.5)

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch["image"]), batch["label"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    torch.manual_seed(0)
    model = Theirs()
    samples = [{"label": index % 3, "image": torch.randn(3, 16, 16)} for index in range(8)]
    make_trainer(namespace, max_epochs=2, **options).fit(
        model, DataLoader(samples, 4, shuffle=True)
    )
    return model.state_dict()


@pytest.mark.parametrize("namespace", [pl, pytorch_lightning])
def test_plotting_leaves_training_as_it_was(namespace, tmp_path):
    plotted = fit(namespace, callbacks=SignalPropagationPlot(every_n_epochs=2))
    torch.testing.assert_close(plotted, fit(namespace), rtol=0, atol=0)
    names = sorted(path.name for path in (tmp_path / "figures").iterdir())
    assert names == ["signal_propagation.png", "signal_propagation_epoch_2.png"]


def test_the_figure_reaches_tensorboard_and_wandb(tmp_path):
    board, wandb = pl.loggers.TensorBoardLogger(tmp_path), pl.loggers.WandbLogger(offline=True)
    fit(callbacks=SignalPropagationPlot(), logger=[board, wandb])
    wandb.experiment.finish()
    assert EventAccumulator(board.log_dir).Reload().Tags()["images"] == [
        "figures/signal_propagation"
    ]
    (uploaded,) = tmp_path.glob("wandb/offline-run-*/files/media/images/figures/*.png")
    png = tmp_path / "lightning_logs/version_0/figures/signal_propagation.png"
    with Image.open(uploaded) as sent, Image.open(png) as kept:
        assert sent.convert("RGB").tobytes() == kept.convert("RGB").tobytes()


def test_a_pattern_that_matches_nothing_fails_at_the_start():
    with pytest.raises(ValueError, match="No module matches 'layer"):
        fit(callbacks=SignalPropagationPlot(blocks="layer*"))


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
@pytest.mark.parametrize("make", [gpt2, bert, vit])
def test_transformers_are_plotted_from_dict_batches(make, precision, tmp_path):
    def train(*callbacks):
        module = Wrapper(make)
        trainer = make_trainer(callbacks=list(callbacks), max_epochs=2, precision=precision)
        trainer.fit(module, loader_for(make))
        return module.state_dict()

    torch.testing.assert_close(train(SignalPropagationPlot(1)), train(), rtol=0, atol=0)
    assert len(list(tmp_path.glob("figures/signal_propagation*.png"))) == 3


def test_a_step_that_moves_a_teacher_and_calls_its_blocks_itself_is_not_affected(tmp_path):
    class Distilling(toys.ManualToy):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Linear(4, 6).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.5)
            super().training_step(batch, batch_idx)

    plotted = toys.fit([SignalPropagationPlot(1, blocks=["net.?", "teacher"])], Distilling())
    plain = toys.fit([], Distilling())
    torch.testing.assert_close(
        plotted.module.state_dict(), plain.module.state_dict(), rtol=0, atol=0
    )
    assert plotted.trainer.global_step == plain.trainer.global_step
    assert (tmp_path / "figures/signal_propagation.png").exists()
