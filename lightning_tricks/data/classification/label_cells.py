"""From the text in a label's cell to the names of classes."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from lightning_tricks.data.classification.options import LayoutOptions
from lightning_tricks.data.classification.tables import NUMBER, clean

Names = tuple[str, ...]

#: How spreadsheets, R, SQL and pandas write that a value is missing.
MISSING = "", "NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NULL", "null", "\\N"
SEPARATORS = "|", ";", ",", " "
PLURAL_TITLE = re.compile(r"(labels|tags|classes|categories|genres|ids|attributes)$", re.IGNORECASE)
WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")
FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*(e[+-]?\d+)?", re.IGNORECASE)
#: Kaggle's ImageNet gives each box of an image as its class and four corners.
CLASS_AND_BOXES = re.compile(r"(n\d{8})( \d+){4}( \1( \d+){4})*")
NUMPY_SCALAR = re.compile(r"np\.\w+\(('[^']*'|\"[^\"]*\"|[\d.-]+)\)")
#: A list without quotes, as YAML, Java and PostgreSQL print it.
BARE_LIST = re.compile(r"\[[^][]*\]|\{[^{}:]*\}|\([^()]*,[^()]*\)")
BRACKETED = re.compile(r"[\[{(].*[\]})]")
QUOTE = re.compile(r"(?<!\w)['\"]")
# More different numbers than this, with fractions among them, are measurements.
MAX_GRADES = 20
MAX_CELL_LENGTH = 100_000


def parse_cells(places: Mapping[str, str], title: str, options: LayoutOptions) -> dict[str, Names]:
    """Return the classes that each cell names.

    Args:
        places: Each different cell, and where it first stands.
        title: The name of their column.
        options: What the user has settled.
    """
    parsed: dict[str, Names] = {}
    plain = {}
    for cell, place in places.items():
        if "\n" in cell or len(cell) > MAX_CELL_LENGTH:
            raise ValueError(f"{place}: the label {cell[:40]!r} does not end. Is a quote open?")
        names = _structured(cell)
        if names is None and BRACKETED.fullmatch(cell) and QUOTE.search(cell):
            raise ValueError(f"{place}: the label {cell[:60]!r} is no plain list of classes.")
        if names is None:
            plain[cell] = place
        else:
            parsed[cell] = names
    _refuse_measurements(plain)
    separator = _separator(plain, title, options)
    for cell in plain:
        parsed[cell] = _names(cell.split(separator) if separator else [cell])
    return parsed


def _names(values: Collection[object]) -> Names:
    names = (" ".join(clean(str(value)).split()) for value in values)
    whole = (match[1] if (match := WHOLE_NUMBER.fullmatch(name)) else name for name in names)
    return tuple(dict.fromkeys(filter(None, whole)))


def _structured(cell: str) -> Names | None:
    """Read a missing value, a printed list, tuple or set, or Label Studio's choices."""
    if cell in MISSING or cell == "set()":
        return ()
    if WHOLE_NUMBER.fullmatch(cell):
        return _names([cell])
    boxes = CLASS_AND_BOXES.fullmatch(cell)
    if boxes:
        return (boxes[1],)
    if cell.startswith(("[", "{", "(")):
        cell = NUMPY_SCALAR.sub(r"\1", cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy prints a list without commas, and Python would join its strings.
            value = ast.literal_eval(re.sub(r"(?<=['\d]) +(?=['\d])", _comma_for(cell), cell))
            value = value.get("choices") if isinstance(value, dict) else value
            value = sorted(value, key=str) if isinstance(value, set) else value
            if isinstance(value, list | tuple) and all(
                isinstance(v, str | int | float) for v in value
            ):
                return _names(value)
        if BARE_LIST.fullmatch(cell) and not QUOTE.search(cell):
            return _names(cell[1:-1].split(","))
    return None


def _comma_for(cell: str) -> str:
    is_numpys = "' '" in cell or re.fullmatch(r"\[[\d ]+\]", cell)
    return "," if is_numpys else r"\g<0>"


def _refuse_measurements(places: Mapping[str, str]) -> None:
    fractions = list(filter(FRACTION.fullmatch, places))
    if 2 * len(fractions) > len(places) > MAX_GRADES:
        raise ValueError(
            f"{places[fractions[0]]}: {fractions[0]} looks like a measurement, and not like a "
            "class. Choose another `label_column`."
        )


def _separator(places: Mapping[str, str], title: str, options: LayoutOptions) -> str | None:
    """Return what parts the labels within a cell, if anything does."""
    if options.label_separator:
        return " " if options.label_separator == "space" else options.label_separator
    present = [mark for mark in SEPARATORS if any(mark in cell for cell in places)]
    if not present or options.multi_label is False:
        return None
    mark = present[0]
    cells = {cell: _names(cell.split(mark)) for cell in places}
    uses = Counter(name for names in cells.values() for name in names)
    compound = {cell: names for cell, names in cells.items() if len(names) > 1}
    # Labels combine freely, while the words of a name mostly belong to it alone.
    combined = [cell for cell, names in compound.items() if all(uses[n] > 1 for n in names)]
    overlapping = [cell for cell, names in compound.items() if any(uses[n] > 1 for n in names)]
    is_list = bool(combined) and 2 * len(combined) >= len(compound)
    is_plural = bool(PLURAL_TITLE.search(title))
    if mark == " ":
        if all(map(NUMBER.fullmatch, uses)) or (is_list and (is_plural or options.multi_label)):
            return mark
        is_doubtful = is_list or bool(overlapping and (is_plural or options.multi_label))
    else:
        if is_list or mark == "|" or options.multi_label:
            return mark
        is_doubtful = bool(overlapping)
    if not is_doubtful:
        return None
    cell = (combined or overlapping)[0]
    raise ValueError(
        f"{places[cell]}: {cell!r} could be one class or several. For several, set "
        f"`label_separator` to {'space' if mark == ' ' else repr(mark)}. For one, set "
        + ("it to '|'." if options.multi_label else "`multi_label` to false.")
    )


def refuse_misspellings(places: Mapping[str, str]) -> None:
    """Raise if two classes differ only in case or punctuation. Single characters may."""
    seen: dict[str, str] = {}
    for name in places:
        other = seen.setdefault(_folded(name), name)
        if other != name and max(len(name), len(other)) > 1:
            raise ValueError(
                f"{places[name]} says {name!r}, but {places[other]} says {other!r}. Spell them "
                "alike or, if they are two classes, list all classes in a file given as `names`."
            )


def _folded(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:!?")
    return re.sub(r"(?<=[^\W\d])[ _-](?=[^\W\d])", " ", text) or name


def sorted_classes(names: Collection[str]) -> list[str]:
    """Sort numbers by their value, so that the label 10 is the eleventh output."""
    if all(map(NUMBER.fullmatch, names)):
        return sorted(names, key=lambda name: (float(name), name))
    return sorted(names)
