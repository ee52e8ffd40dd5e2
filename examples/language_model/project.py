"""A tiny GPT-2 that learns to count, in plain Lightning, transformers and peft."""

import torch
from lightning import LightningModule
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import ModelOutput

VOCABULARY = 16
LENGTH = 12


def counting(stride: int, size: int, seed: int, shuffle: bool = False) -> DataLoader:
    """Return sequences that count by `stride`, with a tenth of the tokens replaced by noise."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.randint(VOCABULARY, (size, 1), generator=generator)
    tokens = (first + stride * torch.arange(LENGTH)) % VOCABULARY
    noise = torch.randint(VOCABULARY, tokens.shape, generator=generator)
    replaced = torch.rand(tokens.shape, generator=generator) < 0.1
    tokens = torch.where(replaced, noise, tokens)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    return DataLoader(rows, batch_size=16, shuffle=shuffle)


def tiny_gpt2() -> GPT2LMHeadModel:
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=32,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return GPT2LMHeadModel(config)


def with_lora(base: GPT2LMHeadModel) -> nn.Module:
    config = LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return get_peft_model(base, config)


class LanguageModel(LightningModule):
    def __init__(self, network: nn.Module, lr: float = 0.01) -> None:
        super().__init__()
        self.network = network
        self.lr = lr

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> ModelOutput:
        return self.network(input_ids=input_ids, labels=labels)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self(**batch).loss
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        output = self(**batch)
        correct = output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]
        self.log("val_loss", output.loss)
        self.log("val_accuracy", correct.float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, lr=self.lr)
