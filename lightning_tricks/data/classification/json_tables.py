"""JSON labels as rows: records, a mapping from image to label, and Label Studio's tasks."""

import json
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]


def json_rows(text: str, by_line: bool) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return a header, and each record's number and cells. Other JSON gives no rows."""
    if by_line:
        content = [json.loads(line) for line in text.split("\n") if line.strip()]
    else:
        content = json.loads(text) if text.strip() else []
    if isinstance(content, dict):
        content = [{"image": name, "label": label} for name, label in content.items()]
    if not (isinstance(content, list) and all(isinstance(item, dict) for item in content)):
        return [], []
    records = [(n, record) for n, item in enumerate(content, 1) for record in _records(item)]
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) * len(records) > 100 * len(text):
        return [], []
    return header, [(n, [_cell(record.get(key)) for key in header]) for n, record in records]


def _records(item: Record) -> Iterator[Record]:
    """Yield a record as it is, or one for each annotation of a Label Studio task."""
    if not (isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list)):
        yield item
        return
    done = [a for a in item["annotations"] if isinstance(a, dict) and not a.get("was_cancelled")]
    # As in Label Studio's own CSV, `annotation_id` tells whose format this is.
    for annotation in done or [{}]:
        record = item["data"] | {"annotation_id": annotation.get("id")}
        for result in annotation.get("result") or []:
            match result:
                case {"from_name": str(name), "value": {"choices": list(choices)}}:
                    record[name] = choices
        yield record


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
