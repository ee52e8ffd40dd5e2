"""Text rendered in fonts, labelled by font, as DeepFont trains on (arXiv 1412.5758)."""

import io
import string
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from lightning_tricks.core.progress import progress
from lightning_tricks.data.folders import find_files, is_visible
from lightning_tricks.data.labelled import LabelledImages, Splits

HEIGHT, WIDTH, FONT_SIZE = 24, 64, 40
IMAGES_PER_FONT = {"train": 400, "val": 50, "test": 100}


def font_files(folder: Path) -> list[str]:
    return find_files(
        folder, lambda name: is_visible(name) and name.lower().endswith((".ttf", ".otf", ".ttc"))
    )


def default_fonts() -> list[str]:
    """Return those of matplotlib's fonts in which letters are letters, and not symbols."""
    fonts = {path: FT2Font(path) for path in font_files(Path(matplotlib.get_data_path(), "fonts"))}
    return [
        p
        for p, font in fonts.items()
        if all(font.get_glyph_name(font.get_char_index(ord(c))) == c for c in "az")
    ]


def render_fonts(paths: list[str]) -> Splits:
    """Render random strings, which no two splits share. All test images are degraded."""
    glyphs = [_glyphs(path) for path in progress(paths, "Reading fonts")]
    stems = [Path(path).stem for path in paths]
    names = [
        stem if stems.count(stem) == 1 else path for stem, path in zip(stems, paths, strict=True)
    ]
    splits = {}
    for seed, (split, count) in enumerate(IMAGES_PER_FONT.items()):
        rng, labels = np.random.RandomState(seed), np.repeat(np.arange(len(paths)), count)
        images = [_line(glyphs[label], rng) for label in labels]
        images = [degrade(x, rng) if split != "train" or rng.rand() < 0.8 else x for x in images]
        splits[split] = LabelledImages(np.array(images), labels, names)
    return splits


def _glyphs(path: str) -> list[np.ndarray]:
    try:
        font, characters = ImageFont.truetype(path, FONT_SIZE), FT2Font(path).get_charmap()
    except (OSError, RuntimeError) as error:
        raise ValueError(f"{path} is no font that can be scaled: {error}") from error
    if missing := [letter for letter in string.ascii_letters if ord(letter) not in characters]:
        raise ValueError(f"{path} has no letter {missing[0]!r}. Take it out of the folder.")
    glyphs = []
    for letter in string.ascii_lowercase * 3 + string.ascii_uppercase:
        image = Image.new(
            "L", (max(1, round(font.getlength(letter))) + FONT_SIZE, 3 * FONT_SIZE // 2)
        )
        ImageDraw.Draw(image).text((FONT_SIZE // 2, 1.1 * FONT_SIZE), letter, 255, font, "ls")
        glyphs.append(np.asarray(image))
    return glyphs


def _line(glyphs: list[np.ndarray], rng: np.random.RandomState) -> Image.Image:
    """Set letters with a random spacing, and cut a window of random size and slope from them."""
    height, spacing = len(glyphs[0]), rng.randint(-1, 5)
    line, left = np.zeros((height, 8 * height), np.uint8), 0
    while left + (glyph := glyphs[rng.randint(len(glyphs))]).shape[1] <= line.shape[1]:
        place = line[:, left : left + glyph.shape[1]]
        np.maximum(place, glyph, out=place)
        left += max(1, glyph.shape[1] - FONT_SIZE + spacing)
    down, across = (
        height / HEIGHT / 2 * rng.uniform(0.8, 1.05) * np.array([1, rng.uniform(0.9, 1.1)])
    )
    matrix = across, 0, rng.uniform(20, 60), rng.uniform(-0.03, 0.03), down, rng.uniform(-2, 8)
    window = Image.fromarray(line).transform(
        (2 * WIDTH, 2 * HEIGHT), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    return window.reduce(2).point(lambda value: 255 - value)


def degrade(image: Image.Image, rng: np.random.RandomState) -> Image.Image:
    """Blur it, shade it, lower its contrast, add noise and save it as a poor JPEG."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 0.8))), float)
    shade = np.linspace(rng.uniform(0, 60), rng.uniform(0, 60), WIDTH)
    pixels = (
        pixels * rng.uniform(0.5, 0.75) + shade + rng.normal(0, rng.uniform(1, 8), pixels.shape)
    )
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
        file, "jpeg", quality=rng.randint(40, 90)
    )
    return Image.open(file).convert("L")
