"""The language model of `examples/`, in a form that a config can name."""

import lightning.pytorch as pl

from examples.language_model.project import LanguageModel, counting, tiny_gpt2, with_lora


class AdaptedGPT(LanguageModel):
    def __init__(self, lora: bool = True):
        super().__init__(with_lora(tiny_gpt2()) if lora else tiny_gpt2())


class Counting(pl.LightningDataModule):
    def train_dataloader(self):
        return counting(stride=3, size=512, seed=1, shuffle=True)

    def val_dataloader(self):
        return counting(stride=3, size=160, seed=2)
