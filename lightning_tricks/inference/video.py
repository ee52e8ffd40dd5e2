"""The frames of a video file, through PyAV."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from lightning_tricks.data.folders import VIDEO_SUFFIXES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Yield each frame upright, as a player shows it."""
    if find_spec("av") is None:
        raise ModuleNotFoundError(f"{path} is a video. Install the extra [video].", name="av")
    import av

    # A playlist under a video's name would make FFmpeg open other files and hosts.
    options = {"protocol_whitelist": "none"}
    try:
        with path.open("rb") as file, av.open(file, "r", options=options) as container:
            if not container.streams.video:
                raise ValueError(f"{path} has no video in it.")
            for frame in container.decode(video=0):
                yield frame.to_image().rotate(frame.rotation, expand=True)
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read as a video: {error.strerror}") from error
