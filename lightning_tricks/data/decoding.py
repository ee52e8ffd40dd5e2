"""Image files to uint8 tensors, the same way for training, validation and prediction."""

import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin
from torch import Tensor

from lightning_tricks.core.preserve import shadowed
from lightning_tricks.data.levels import Levels, deep_pixels, to_bytes

Size = tuple[int, int]  # height, width

GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"}
MAX_PIXELS = 150_000_000
JPEG_END = b"\xff\xd9"
# What Pillow's plugins raise for a damaged file.
DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    IndexError,
    TypeError,
    RuntimeError,
    struct.error,
)
# Read in the other byte order, a file gives its low bytes.
SWAPPED_BYTES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(ValueError):
    """A file that should hold an image does not."""


@cache
def _reads_heic() -> bool:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return False
    register_heif_opener()
    return True


@dataclass(frozen=True)
class Held:
    """An image that a dataset object holds, as the bytes of a file or decoded."""

    name: str
    content: bytes | Image.Image

    def __str__(self) -> str:
        return self.name


def _open(path: str | Held) -> Image.Image:
    content = path.content if isinstance(path, Held) else path
    if isinstance(content, Image.Image):
        return content
    source = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        return Image.open(source)
    except Image.UnidentifiedImageError:
        # Phones also put HEIC into files called .jpg.
        if _reads_heic():
            return Image.open(source)
        raise


@contextmanager
def opened(path: str | Held) -> Iterator[Image.Image]:
    """Open an image, and put its path into any error of reading it."""
    try:
        with _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"{path}: {_cause(str(path), error)}") from error


def _is_lfs_pointer(path: str) -> bool:
    with suppress(OSError, ValueError), Path(path).open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False


def _cause(path: str, error: Exception) -> str:
    if _is_lfs_pointer(path):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if path.lower().endswith((".heic", ".heif")):
        if _reads_heic():
            return f"pillow-heif cannot decode it: {str(error).strip()}"
        return "HEIC needs pillow-heif: pip install 'lightning_tricks[heic]'"
    return "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else str(error)


def exif_orientation(image: Image.Image) -> object:
    try:
        # PNG's own method would decode all pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except DAMAGE:
        return None


def _load(image: Image.Image) -> None:
    """Decode the pixels. Like a viewer, accept a file that ends early, if most of it is there."""
    # Pillow's own switch for this is global, and would change the user's other code.
    if isinstance(image, JpegImagePlugin.JpegImageFile) and image.tile:
        is_cut = _load_jpeg(image)
    elif isinstance(image, PngImagePlugin.PngImageFile) and image.tile:
        is_cut = _load_png(image)
    else:
        image.load()
        return
    if is_cut:
        lower_half = np.asarray(image)[image.height // 2 :]
        # What is missing stays black in a PNG, and is filled with grey in a JPEG.
        blanks = (0,) if image.format == "PNG" else (127, 128)
        if np.isin(lower_half, blanks).mean() > 0.99:
            raise ValueError("the file is cut short, and half of the picture is missing")


def _load_jpeg(image: JpegImagePlugin.JpegImageFile) -> bool:
    """Supply the end marker if it is missing, and tell whether it was."""
    ending = [JPEG_END]

    def read(count: int) -> bytes:
        assert image.fp is not None
        return image.fp.read(count) or (ending.pop() if ending else b"")

    with shadowed(image, load_read=read):
        image.load()
    return not ending


def _load_png(image: PngImagePlugin.PngImageFile) -> bool:
    """Keep the lines that were decoded, and tell whether the file ended early."""
    # Pillow discards pixels of its own making after a failure.
    image.im = Image.new(image.mode, image.size).im
    try:
        image.load()
    except OSError as error:
        if "truncated" not in str(error).lower() or image.info.get("interlace"):
            raise
        image.tile = []
        return True
    return False


def check_readable(path: str | Held) -> None:
    """Decode a file as cheaply as it can be, and raise if that fails."""
    with opened(path) as image:
        image.draft(None, (64, 64))
        _load(image)


def is_grey(path: str | Held) -> bool:
    """Tell from the header whether a file has one colour channel."""
    with opened(path) as image:
        return image.mode in GREY_MODES


def image_size(path: str | Held) -> Size:
    """Tell from the header the height and width of an image once it is upright."""
    with opened(path) as image:
        # TIFF reports its upright size already.
        turned = exif_orientation(image) in (5, 6, 7, 8)
        return image.size if turned and image.format != "TIFF" else image.size[::-1]


def as_size(image_size: int | Sequence[int] | str) -> Size:
    sides = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
    match sides:
        case (int(height), int(width)) if 0 < min(height, width) <= max(height, width) <= 8192:
            return height, width
    raise ValueError(f"image_size must be one or two sides of 1 to 8192, not {image_size!r}")


def _deep_colours(path: str | Held, image: Image.Image) -> np.ndarray | None:
    """Return the values of an unloaded 16-bit RGB file, of which Pillow keeps the high bytes."""
    tiles = getattr(image, "tile", [])
    arguments = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in tiles]
    modes = {own[0] if own else None for own in arguments}
    if not (len(modes) == 1 and isinstance(mode := modes.pop(), str) and mode in SWAPPED_BYTES):
        return None
    with opened(path) as swapped:
        vars(swapped)["tile"] = [
            tile._replace(args=(SWAPPED_BYTES[mode], *own[1:]))
            for tile, own in zip(tiles, arguments, strict=True)
        ]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(swapped)


def read_deep(path: str | Held) -> np.ndarray | None:
    """Return the values of an image of more than eight bits, or None for any other."""
    with opened(path) as image:
        colours = _deep_colours(path, image)
        return deep_pixels(image) if colours is None else colours


def read_upright(
    path: str | Held, draft: Callable[[Size], Size] | None = None, levels: Levels | None = None
) -> Image.Image:
    """Decode to eight bits. A JPEG may come as small as `draft` makes its width and height."""
    with opened(path) as image:
        if draft:
            image.draft(None, draft(image.size))
        colours = _deep_colours(path, image) if levels else None
        _load(image)
        pixels = deep_pixels(image) if colours is None else colours
        plain = _on_white(image) if pixels is None else Image.fromarray(to_bytes(pixels, levels))
        turn = TURNS.get(exif_orientation(image))  # type: ignore[call-overload]
        return plain if turn is None else plain.transpose(turn)


def read_image(
    path: str | Held, channels: int, size: Size | None, levels: Levels | None = None
) -> Tensor:
    """Return an upright CHW image with 1 or 3 channels, scaled and centre-cropped to `size`."""
    # Keep twice what the resize needs.
    image = read_upright(path, (lambda _: (2 * max(size),) * 2) if size else None, levels)
    return to_tensor(image, channels, size)


def read_reduced(
    path: str | Held, channels: int, factor: int, levels: Levels | None = None
) -> Tensor:
    """Return an upright CHW image whose sides are `factor` times shorter."""
    if factor == 1:
        return read_image(path, channels, None, levels)
    height, width = (-(-side // factor) for side in image_size(path))
    image = read_upright(
        path, lambda size: (size[0] // factor or 1, size[1] // factor or 1), levels
    )
    image = image.convert("L" if channels == 1 else "RGB")
    return to_tensor(image.resize((width, height), Image.Resampling.BOX), channels, None)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def to_tensor(image: Image.Image, channels: int, size: Size | None) -> Tensor:
    """Convert an 8-bit image to a CHW tensor, scaled and centre-cropped to `size`."""
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if size and size != (image.height, image.width):
        image = ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))
