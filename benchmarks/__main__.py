"""Print every comparison, or those whose names start with the given ones.

A comparison whose peer or files are missing is skipped. Peers are not dependencies, so put them
into a folder that is on PYTHONPATH: pip install --target peers --no-deps h5py pytorchyolo imaug six
scikit-image shapely imageio lazy_loader tifffile terminaltables 'opencv-python-headless<5'
"""

from argparse import ArgumentParser
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context

from benchmarks import (
    adanet,
    biggan,
    callbacks,
    commands,
    devices,
    engines,
    loading,
    nf_resnet,
    overhead,
    studies,
    verdicts,
    yolo,
)

if __name__ == "__main__":
    parser = ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--biggan", help="a checkout of github.com/ajbrock/BigGAN-PyTorch")
    parser.add_argument("--darknet", help="a folder with yolov3-tiny.weights and data/dog.jpg")
    options = parser.parse_args()
    yolo_peers = find_spec("pytorchyolo") and find_spec("cv2")
    comparisons = {
        "nf_resnet_training": nf_resnet.training,
        "nf_resnet_inference": nf_resnet.inference,
        "engines": find_spec("openvino") and engines.main,
        "adanet": adanet.main,
        "biggan_training": options.biggan and partial(biggan.training, options.biggan),
        "biggan_sampling": options.biggan and partial(biggan.sampling, options.biggan),
        "yolo_training": yolo_peers and yolo.training,
        "yolo_inference": yolo_peers
        and options.darknet
        and partial(yolo.inference, options.darknet),
        "callbacks": callbacks.main,
        "loading": loading.main,
        "overhead": overhead.main,
        "commands": commands.main,
        "devices": devices.main,
        "studies": studies.main,
        "verdicts": verdicts.main,
    }
    if unknown := [
        name for name in options.names if not any(key.startswith(name) for key in comparisons)
    ]:
        parser.error(f"{unknown[0]} starts none of {', '.join(comparisons)}")
    for name, run in comparisons.items():
        if name.startswith(tuple(options.names)):
            print(f"## {name}\n" if run else f"## {name}: skipped, see --help\n", flush=True)
            # Some tune the allocator, which cannot be undone. CUDA does not survive a fork.
            process = get_context("spawn").Process(target=run or None)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)
