"""`predict` from an ONNX file. It needs no Trainer, and so starts seconds sooner."""

from argparse import Namespace

from lightning_tricks.inference.answering import write_onnx_answers
from lightning_tricks.runs.wishes import Wishes


def predict_onnx(options: Namespace) -> None:
    wishes = Wishes(
        options.input, options.output, options.pictures, options.top_k, options.min_score
    )
    print(f"Wrote the predictions to {write_onnx_answers(options.ckpt_path, wishes)}")
