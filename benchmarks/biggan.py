"""BigGAN beside the authors' code: `python -m benchmarks biggan --biggan PATH`.

PATH is a checkout of github.com/ajbrock/BigGAN-PyTorch, which needs h5py. A step is one update of
the discriminator and one of the generator, then its EMA. Ours runs inside a Trainer.
"""

import contextlib
import io
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.fitting import fit_in_turns
from benchmarks.timing import DEVICE, Turns, compare_in_processes, count_flops, tune_process
from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.deploy import freeze, load_biggan, save_onnx
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.networks import BigGANDiscriminator, BigGANGenerator
from lightning_tricks.tasks import GAN

# Side, width, batch and classes.
CASES = [(32, 64, 32, 10), (128, 32, 8, 1000), (64, 16, 16, 100)]
Case = tuple[int, int, int, int]


def real_batch(side: int, batch: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.rand(batch, 3, side, side, device=DEVICE) * 2 - 1
    return images, torch.randint(classes, (batch,), device=DEVICE)


def ours(case: Case, turns: Turns) -> None:
    side, width, batch, classes = case
    model = GAN(BigGANGenerator(side, classes, width), BigGANDiscriminator(side, classes, width))
    fit_in_turns(model, real_batch(side, batch, classes), turns)


def _options(case: Case) -> dict:
    side, width, _, classes = case
    large = side > 32
    noise_size = 20 * (side.bit_length() - 2) if large else 128
    options = {"resolution": side, "n_classes": classes, "G_ch": width, "D_ch": width}
    options |= {"G_shared": large, "shared_dim": 128, "hier": large, "dim_z": noise_size}
    options |= {"G_attn": "64", "D_attn": str(min(64, side // 2)) if large else "0"}
    return options


def authors(path: str, tuned: bool, case: Case, turns: Turns) -> None:
    """Tuned means bf16, fused Adam and the allocator setting."""
    sys.path.insert(0, path)
    import BigGAN
    import train_fns
    import utils

    side, _, batch, classes = case
    options = _options(case)
    config = {"batch_size": batch, "toggle_grads": True, "split_D": False, "ema": True}
    config |= {"num_D_steps": 1, "num_D_accumulations": 1, "num_G_accumulations": 1}
    config |= {"D_ortho": 0.0, "G_ortho": 0.0}
    with contextlib.redirect_stdout(io.StringIO()):
        generator = BigGAN.Generator(**options).to(DEVICE)
        discriminator = BigGAN.Discriminator(**options).to(DEVICE)
        average = BigGAN.Generator(**options, skip_init=True, no_optim=True).to(DEVICE)
        ema = utils.ema(generator, average)
    if tuned:
        tune_process()
        for network in generator, discriminator:
            network.optim.param_groups[0]["fused"] = True
    noise, labels = utils.prepare_z_y(batch, options["dim_z"], classes, DEVICE)
    both = BigGAN.G_D(generator, discriminator)
    if tuned:
        both.forward = autocast(DEVICE, fastest_dtype(DEVICE))(both.forward)
    train = train_fns.GAN_training_function(
        generator, discriminator, both, noise, labels, ema, {"itr": 1}, config
    )
    images, classes_shown = real_batch(side, batch, classes)
    for _ in turns:
        train(images, classes_shown)


def training(path: str) -> None:
    for case in CASES:
        rivals = {
            "ours": partial(ours, case),
            "authors' as shipped": partial(authors, path, False, case),
            "authors' tuned": partial(authors, path, True, case),
        }
        compare_in_processes("BigGAN step, {} px, width {}, batch {}".format(*case), rivals, 5)


def _their_generator(path: str, case: Case) -> torch.nn.Module:
    sys.path.insert(0, path)
    import BigGAN

    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        return BigGAN.Generator(**_options(case), no_optim=True)


def _inputs(case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    noise = torch.randn(
        case[2], _options(case)["dim_z"], generator=torch.Generator().manual_seed(0)
    )
    return noise, torch.arange(case[2]) % case[3]


def sample(rival: str, path: str, case: Case, folder: Path, turns: Turns) -> None:
    """All rivals have the weights of one file that the authors' code wrote."""
    if rival != "authors' as shipped":
        tune_process()
    noise, labels = _inputs(case)
    if rival == "ONNX Runtime":
        session = onnx_session(folder / "G.onnx")
        for _ in turns:
            (turns.answer,) = session.run(None, {"noise": noise.numpy(), "labels": labels.numpy()})
        return
    noise, labels = noise.to(DEVICE), labels.to(DEVICE)
    if rival.startswith("ours"):
        calls = 0 if "uncompiled" in rival else 1e9
        frozen = freeze(load_biggan(folder / "G.pth").to(DEVICE), noise, labels, calls=calls)
        for _ in turns:
            turns.answer = frozen(noise, labels).cpu()
        return
    generator = _their_generator(path, case).to(DEVICE).eval()
    generator.load_state_dict(torch.load(folder / "G.pth"))
    dtype = fastest_dtype(DEVICE) if "tuned" in rival else torch.float32
    with torch.no_grad(), autocast(DEVICE, dtype):
        for _ in turns:
            turns.answer = generator(noise, generator.shared(labels)).float().cpu()


def sampling(path: str) -> None:
    names = "ours", "ours, uncompiled", "authors' as shipped", "authors' tuned", "ONNX Runtime"
    for case in CASES[:2]:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder, generator, inputs = Path(scratch), _their_generator(path, case), _inputs(case)
            for layer in generator.modules():
                layer.momentum = 0.5
            # This gives BatchNorm its statistics.
            for _ in range(4):
                generator(inputs[0], generator.shared(inputs[1]))
            torch.save(generator.state_dict(), folder / "G.pth")
            loaded = load_biggan(folder / "G.pth")
            save_onnx(
                loaded,
                folder / "G.onnx",
                dict(zip(("noise", "labels"), inputs, strict=True)),
                ["images"],
            )
            rivals = {name: partial(sample, name, path, case, folder) for name in names}
            flops = count_flops(partial(loaded, *inputs))
            compare_in_processes(
                "BigGAN samples, {} px, width {}, batch {}".format(*case), rivals, 7, flops
            )
