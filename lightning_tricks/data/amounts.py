"""What suits an amount of training images. An argument asks for it with `auto`."""

USUAL_VAL_SHARE = 0.1
MAX_VAL_SHARE = 0.2
# With 50 images an accuracy is known to about five points, and with 2,000 to under one.
FEWEST_VAL_IMAGES = 50
MOST_VAL_IMAGES = 2000
MANY_IMAGES = 5000


def val_fraction_for(images: int) -> float:
    """Return a tenth, but enough for 50 images, up to a fifth, and no more than 2,000.

    >>> [val_fraction_for(images) for images in (100, 400, 3000, 50_000)]
    [0.2, 0.125, 0.1, 0.04]
    """
    wanted = min(max(USUAL_VAL_SHARE * images, FEWEST_VAL_IMAGES), MOST_VAL_IMAGES)
    share = min(wanted / max(images, 1), MAX_VAL_SHARE)
    return float(f"{share:.3g}")


def crop_for(images: int) -> float:
    """Return the smallest share of an image that a random crop shows. A large set needs less."""
    return 0.6 if images < MANY_IMAGES else 0.8


def fine_tuning_epochs(images: int) -> int:
    """Return how often a pretrained classifier should see its training images.

    >>> [fine_tuning_epochs(images) for images in (100, 300, 1000, 3000, 50_000)]
    [8, 7, 5, 4, 4]
    """
    return min(8, max(4, round(5 * (1000 / images) ** 0.25)))
