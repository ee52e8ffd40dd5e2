import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_tricks.data import ImageData
from lightning_tricks.data.decoding import image_size, read_image
from lightning_tricks.data.levels import usual_levels

UPRIGHT = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.transpose(1, 0, 2),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(UPRIGHT, -1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientations_come_out_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save("a.png", exif=exif)
    assert image_size("a.png") == (6, 8)
    assert np.array_equal(read_image("a.png", 3, None).permute(1, 2, 0), UPRIGHT)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_16_bit_ramp_stays_a_ramp(name, channels):
    Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None]).save(name)
    assert read_image(name, channels, None).tolist() == [[list(range(256))]] * channels


@pytest.mark.parametrize(
    ("mode", "name"), [("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.jpg"), ("RGB", "a.webp")]
)
def test_colour_modes_keep_their_colour(mode, name):
    Image.new("RGB", (16, 16), (204, 51, 102)).convert(mode).save(name)
    colour = read_image(name, 3, (4, 4)).float().mean((1, 2))
    torch.testing.assert_close(colour, torch.tensor([204.0, 51, 102]), atol=3, rtol=0)


def test_black_ink_on_transparency_stays_visible():
    drawing = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    drawing.save("a.png")
    assert read_image("a.png", 1, None).tolist() == [[[0, 255]]]


def test_resizing_crops_the_centre_and_keeps_proportions():
    pixels = np.zeros((40, 120), np.uint8)
    pixels[:, 30:90] = 200
    Image.fromarray(pixels).save("a.png")
    assert (read_image("a.png", 1, (10, 10)) == 200).all()


def test_values_without_a_known_range_are_refused():
    Image.fromarray(np.full((2, 2), 300.0, np.float32)).save("a.tif")
    with pytest.raises(ValueError, match=r"a\.tif: its values lie outside 0 to 1"):
        read_image("a.tif", 1, None)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_without_its_last_bytes_is_used(progressive):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("whole.jpg", progressive=progressive)
    Path("cut.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-20])
    assert torch.equal(*(read_image(name, 3, None)[:, :40] for name in ("whole.jpg", "cut.jpg")))
    with pytest.raises(OSError, match="truncated"), Image.open("cut.jpg") as image:
        image.load()


def test_damaged_exif_does_not_cost_the_image():
    Image.fromarray(UPRIGHT).save("a.png", exif=b"Exif\0\0nonsense")
    assert np.array_equal(read_image("a.png", 3, None).permute(1, 2, 0), UPRIGHT)


def write_deep_colours(path, pixels):
    """Pillow cannot write a 16-bit RGB PNG."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [(0, 4095, "u2"), (51240, 52180, "u2"), (-1000, 3000, "i4"), (20, 45, "f4"), (0, 4095, "rgb")],
)
def test_deep_images_are_spread_by_the_stored_range_of_the_training_split(low, high, kind):
    ramp = np.linspace(low, high, 256).reshape(16, 16)
    dim = (ramp + low) / 2
    for name, pixels in {"train/a": ramp, "train/b": dim, "val/a": dim}.items():
        Path(name).mkdir(parents=True)
        if kind == "rgb":
            write_deep_colours(Path(name, "0.png"), np.stack([pixels] * 3, -1))
        else:
            Image.fromarray(pixels.astype(kind)).save(f"{name}/0.tif")
    data = ImageData("digits")
    data.load_state_dict(ImageData(".").state_dict())
    assert data.export_metadata["preprocessing"]["levels"] == (low, high)
    ((images, _),) = data.unlabelled_dataloader("val")[1]
    values = data.format.to_pixels(images)[0, 0].flatten() * 255
    torch.testing.assert_close(values, torch.arange(256) / 2, atol=1, rtol=0)


def test_a_dead_pixel_does_not_set_the_range():
    frame = np.linspace(50000, 51000, 10000).astype(np.uint16)
    frame[5000] = 0
    assert usual_levels([frame]) == pytest.approx((50000, 51000), abs=2)
    assert usual_levels([np.arange(65536, dtype=np.uint16)]) is None


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_heic_is_read_upright(name):
    heif = pytest.importorskip("pillow_heif")
    picture = Image.new("RGB", (64, 32), (204, 51, 102))
    exif = picture.getexif()
    exif[0x0112] = 6
    picture.info["exif"] = exif.tobytes()
    heif.register_heif_opener()
    picture.save(name, "HEIF")
    image = read_image(name, 3, None)
    assert image.shape[1:] == image_size(name) == (64, 32)
    torch.testing.assert_close(
        image[:, 9, 9].float(), torch.tensor([204.0, 51, 102]), atol=4, rtol=0
    )


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_a_png_is_used_unless_half_of_it_is_missing(mode):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    picture = Image.fromarray(pixels).convert(mode)
    picture.save("whole.png")
    whole = Path("whole.png").read_bytes()
    expected = np.asarray(picture.convert("RGB"))
    assert np.array_equal(read_image("whole.png", 3, None).permute(1, 2, 0), expected)
    Path("cut.png").write_bytes(whole[:-100])
    assert np.array_equal(read_image("cut.png", 3, None).permute(1, 2, 0)[:56], expected[:56])
    Path("cut.png").write_bytes(whole[: len(whole) // 3])
    with pytest.raises(ValueError, match="half of the picture"):
        read_image("cut.png", 3, None)
