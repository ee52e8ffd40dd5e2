"""Parsing annotation files, each kind within its limit."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from lxml import etree

from lightning_tricks.storage.files import read_text

# COCO train's file has 470 MB.
MAX_JSON_BYTES = 2_000_000_000
#: For XML and CSV files that hold a whole dataset.
MAX_TABLE_BYTES = 500_000_000
#: For lists, and for the files of one image.
MAX_TEXT_BYTES = 50_000_000
MAX_YAML_BYTES = 2_000_000
YAML_SUFFIXES = ".yaml", ".yml"
# Outlines, masks and embedded images are most of a file, and say nothing that a box needs.
BULKY_KEYS = "segmentation", "keypoints", "imageData", "rle"
XML_OPTIONS = {"resolve_entities": False, "remove_comments": True, "remove_pis": True}


def check_size(path: str, limit: int) -> str:
    if not Path(path).is_file():
        raise ValueError(f"{path} is not a plain file.")
    if Path(path).stat().st_size > limit:
        raise ValueError(f"{path} is past the limit of {limit:,} bytes for such a file.")
    return path


def read_lines(path: str) -> list[tuple[int, str]]:
    """Return the numbers and text of the lines that are neither blank nor comments."""
    lines = enumerate(map(str.strip, read_text(check_size(path, MAX_TEXT_BYTES)).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("#")]


@contextmanager
def paused_collector() -> Iterator[None]:
    """Spare the garbage collector from walking millions of new objects, none of them garbage."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _without_bulk(item: dict[str, Any]) -> dict[str, Any]:
    # Dropped while parsing, they never all exist at once.
    for key in BULKY_KEYS:
        item.pop(key, None)
    return item


def parse_json(text: str, path: str) -> Any:
    try:
        return json.loads(text, object_hook=_without_bulk)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not whole JSON: {error}") from error


@contextmanager
def _opened_xml(path: str) -> Iterator[Any]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except etree.XMLSyntaxError as error:
        raise ValueError(f"{path}:{error.lineno}: cannot read it: {error.msg}") from error


def _plain_tag(element: Any) -> str:
    return element.tag.rpartition("}")[2].lower()


def xml_root_tag(path: str) -> str:
    """Return the name of the outermost element, without reading much further."""
    with _opened_xml(check_size(path, MAX_TABLE_BYTES)) as file:
        _, root = next(etree.iterparse(file, ["start"], **XML_OPTIONS))
    return _plain_tag(root)


def read_xml(path: str, limit: int) -> Any:
    """Return the outermost element, with all tags in lower case and without a namespace."""
    with _opened_xml(check_size(path, limit)) as file:
        root = etree.fromstring(file.read(), etree.XMLParser(**XML_OPTIONS))
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and (declarations.entities() or list(root.iter(etree.Entity))):
        raise ValueError(f"{path} has entities of its own, which are not read.")
    for element in root.iter():
        element.tag = _plain_tag(element)
    return root


def read_yaml(path: str) -> dict[str, Any]:
    """Return a `data.yaml` with all values as text, so that a class `no` or `010` stays that."""
    try:
        content = yaml.load(read_text(check_size(path, MAX_YAML_BYTES)), yaml.BaseLoader)
        size = _expanded_size(content, {})
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {error}") from error
    if size > MAX_YAML_BYTES:
        raise ValueError(f"{path} has aliases that take it past {MAX_YAML_BYTES:,} characters.")
    return content if isinstance(content, dict) else {}


def _expanded_size(value: Any, known: dict[int, int]) -> int:
    """Count the characters that a value has with its aliases written out, visiting each once."""
    if not isinstance(value, list | dict):
        return len(value or " ")
    if id(value) not in known:
        children = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(value)]
