"""Bounds on what a typed or stored size may allocate."""

from lightning_tricks.data.decoding import Size

MAX_BATCH_PIXELS = 2**28


def check_batch_pixels(images: int, size: Size | None) -> None:
    if size is None:
        return
    height, width = size
    if images * height * width > MAX_BATCH_PIXELS:
        raise ValueError(
            f"A batch of {images:,} image(s) of {height:,}x{width:,} is past the limit of "
            f"{MAX_BATCH_PIXELS:,} pixels. Lower image_size or batch_size."
        )
