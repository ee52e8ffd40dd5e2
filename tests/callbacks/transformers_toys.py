"""Tiny transformers, and a module without a `forward` that trains one on dict batches."""

import lightning.pytorch as pl
import torch
import transformers
from torch.utils.data import DataLoader

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def gpt2():
    config = transformers.GPT2Config(vocab_size=20, bos_token_id=0, eos_token_id=0, **SIZES)
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(vocab_size=20, intermediate_size=32, **SIZES)
    return transformers.BertForSequenceClassification(config)


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=2, intermediate_size=32, **SIZES)
    return transformers.ViTForImageClassification(config)


def batch_for(make):
    """Return four samples. Texts have as many tokens as the models have channels."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0, 1, 1, 0])
    if make is vit:
        return {"pixel_values": torch.randn(4, 3, 8, 8, generator=generator), "labels": labels}
    ids = torch.randint(20, (4, 16), generator=generator)
    mask = (torch.arange(16) < torch.tensor([[16], [9], [5], [12]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids if make is gpt2 else labels}


def loader_for(make):
    return DataLoader([batch_for(make)] * 2, batch_size=None)


class Wrapper(pl.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.model = make()

    def training_step(self, batch):
        labels = batch.pop("labels")
        loss = self.model(**batch, labels=labels).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
