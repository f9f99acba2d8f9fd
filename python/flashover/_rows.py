"""Writes rows that are in memory to a file, without importing pandas, NumPy or datasets."""

import datetime
import decimal
import enum
import json
import math
import os
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Protocol


class Table(Protocol):
    """A pandas DataFrame or a `datasets.Dataset`."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Table


def as_path(rows: Any, folder: Path, name: str, lone_column: str | None = None) -> str:
    """The path that `rows` is, or a file in `folder` that holds them. A row that is no dict goes in `lone_column`."""
    if isinstance(rows, str | os.PathLike):
        return os.path.expanduser(rows)
    path, count = folder / f"{name}.json", 0
    # A list, because a file of one object may be taken for a table. Each row has a line, which messages refer to.
    with open(path, "xb") as file:
        for count, row in enumerate(_records(rows, name), 1):
            if not isinstance(row, Mapping):
                if lone_column is None:
                    raise TypeError(f"{name}: row {count} is a {type(row).__name__}, and must be a dict of columns")
                row = {lone_column: row}
            file.write((b"[" if count == 1 else b",\n") + _line(row, f"{name}: row {count}"))
        file.write(b"]\n")
    if count == 0:
        raise ValueError(f"{name} has no rows")
    return str(path)


def _line(row: Mapping[Any, Any], place: str) -> bytes:
    cells = []
    for column, value in row.items():
        try:
            cells.append(json.dumps({str(column): plain(value)}, ensure_ascii=False, allow_nan=False)[1:-1].encode())
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{place}, column `{column}`: {error}") from None
    return b"{" + b", ".join(cells) + b"}"


def _records(rows: Any, name: str) -> Any:
    if _is_a(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise ValueError(f"{name} has two columns called `{rows.columns[rows.columns.duplicated()][0]}`")
        columns = [_cells(column) for _, column in rows.items()]
        return (dict(zip(rows.columns, cells, strict=True)) for cells in zip(*columns, strict=True))
    if _is_a(rows, "datasets", "DatasetDict") or _is_a(rows, "datasets", "IterableDatasetDict"):
        raise TypeError(f"{name} has the splits {', '.join(map(str, rows))}; pass one of them")
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise TypeError(
            f"{name} must be a path, a list of dicts, a DataFrame or a Dataset, not a {type(rows).__name__}"
        )
    if _is_a(rows, "datasets", "Dataset"):
        dataset: Any = rows
        # These formats give tables for rows, or round their numbers. A custom one is the user's transform.
        if dataset.format["type"] not in (None, "custom"):
            rows = dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    return rows


def _cells(column: Any) -> Iterable[Any]:
    # pandas turns a column of integers into floats as soon as one is missing, and `42.0` is not the answer `42`.
    if column.dtype.kind == "f" and column.hasnans and all(float(cell).is_integer() for cell in column.dropna()):
        return (None if plain(cell) is None else int(cell) for cell in column.array)
    cells: Iterable[Any] = column.array
    return cells


def plain(value: Any, nan: float | None = None) -> Any:
    """`value` in JSON's types. The same value always gives the same result, which resuming relies on."""
    if isinstance(value, enum.Enum):
        return plain(value.value, nan)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return nan if math.isnan(value) else float(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, nan) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.decode()
    if isinstance(value, Set):
        return sorted((plain(item, nan) for item in value), key=repr)
    if isinstance(value, Sequence):
        return [item if type(item) is int else plain(item, nan) for item in value]
    return _plain_object(value, nan)


def _plain_object(value: Any, nan: float | None) -> Any:
    if any(value is getattr(sys.modules.get("pandas"), name, None) for name in ("NA", "NaT")):
        return None
    if _is_a(value, "numpy", "floating"):
        # Through text, so that a float32's 0.1 does not become 0.10000000149.
        return plain(float(str(value)), nan)
    if _is_a(value, "numpy", "datetime64"):
        return None if str(value) == "NaT" else str(value)
    if _is_a(value, "numpy", "ndarray") and value.dtype.kind in "fM":
        return [plain(item, nan) for item in value] if value.ndim else plain(value[()], nan)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, decimal.Decimal | uuid.UUID | datetime.timedelta) or _is_a(value, "torch", "dtype"):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(value.tolist(), nan)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _is_a(value: Any, module: str, name: str) -> bool:
    """A value can only be of a module's type if something has imported that module."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)
