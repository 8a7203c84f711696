"""Finds the images and the labels among named columns: of a dict, a DataFrame, a Hugging Face set or a CSV file."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

IMAGE_COLUMNS = (
    *("image", "images", "img", "x", "pixelvalues"),
    *("path", "filepath", "imagepath", "filename", "file", "paths", "filepaths", "filenames", "files"),
)
LABEL_COLUMNS = ("label", "labels", "y", "class", "classid", "classname", "category", "target", "finelabel")


def pick(columns: Iterable[Any]) -> tuple[Any, Any]:
    """The names of the column of images and of the column of labels, which is None if there is none."""
    columns = list(columns)
    image, label = find(columns, IMAGE_COLUMNS), find(columns, LABEL_COLUMNS)
    others = [column for column in columns if column not in (image, label)]
    if image is None and len(others) != 1:
        raise ValueError(f"Expected the images under a name such as 'image', 'path' or 'filename'. Received: {columns}")
    return others[0] if image is None else image, label


def find(columns: Iterable[Any], names: Iterable[str]) -> Any:
    """The first of `names` that is among the columns, whatever its case and its spaces or underscores."""
    spelled = {re.sub(r"[\s_-]", "", str(column)).lower(): column for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def read_csv(path: Path) -> tuple[list[str], list[str] | None]:
    """The picture files that a CSV file lists, relative to its own folder, and their labels if it has any."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not in UTF-8. Save it as "CSV UTF-8".') from None
    delimiter = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    header = rows[0][1] if rows else []
    image, label = find(header, IMAGE_COLUMNS), find(header, LABEL_COLUMNS)
    if image is None or (label is None and len(set(header) - {""}) > 1):
        raise ValueError(f"The first line of {path} must name its columns, as `path,label`. Received: {header}")
    files, labels = [], []
    for line, cells in rows[1:]:
        row = dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]) or not all(row.get(column) for column in (image, label) if column):
            raise ValueError(f"{path}, line {line}: expected a value for each of {header}. Received: {cells}")
        # Lists made on Windows have backslashes.
        files.append(os.fspath(path.parent / row[image].replace("\\", "/")))
        labels.append(re.sub(r"^(\d+)\.0+$", r"\1", row.get(label, "")))  # pandas may write class 3 as 3.0
    return files, labels if label else None
