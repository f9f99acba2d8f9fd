"""What becomes of the cells of rows that are in memory."""

import datetime
import json
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pytest

from flashover._rows import as_path


def written(rows: Any) -> str:
    """As text, in which 42 and 42.0 differ."""
    path = Path(as_path(rows, Path.cwd(), "rows"))
    text = json.dumps(json.loads(path.read_bytes()))
    path.unlink()
    return text


def test_a_dataframes_missing_cells_are_null_and_its_numbers_are_as_typed() -> None:
    columns = {
        "text": ["é\n", None],
        "answer": [42, None],
        "whole": [1.0, 2.0],
        "count": pd.array([2**60 + 1, None], dtype="Int64"),
        "score": np.array([0.1, np.nan], dtype=np.float32),
        "label": [True, False],
        "kind": pd.Categorical(["a", None]),
        "day": pd.to_datetime(["2020-01-02", None]),
    }
    first = ["é\n", 42, 1.0, 2**60 + 1, 0.1, True, "a", "2020-01-02T00:00:00"]
    rows = [dict(zip(columns, first, strict=True)), dict.fromkeys(columns) | {"whole": 2.0, "label": False}]
    assert written(pd.DataFrame(columns, index=[7, 7])) == json.dumps(rows)


def test_values_inside_lists_and_messages_are_converted_too() -> None:
    messages = np.array([{"content": np.str_("a"), "weight": np.int8(1), "name": float("nan")}])
    row = {"messages": messages, "ids": np.arange(2), "pair": (b"x", datetime.date(2020, 1, 2), pd.NA)}
    expected = {
        "messages": [{"content": "a", "weight": 1, "name": None}],
        "ids": [0, 1],
        "pair": ["x", "2020-01-02", None],
    }
    assert written([row]) == json.dumps([expected])


@pytest.mark.parametrize("kind", [None, "numpy", "pandas", "arrow"])
def test_a_datasets_format_chooses_columns_and_changes_no_value(kind: str | None) -> None:
    table = datasets.Dataset.from_dict({"ids": [[1], [2, 3]], "score": [0.5, 0.123456789012], "hidden": [1, 2]})
    rows = table.select([1]).with_format(kind, columns=["ids", "score"])
    assert written(rows) == json.dumps([{"ids": [2, 3], "score": 0.123456789012}])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "rows has no rows"),
        (["text"], "row 1 is a str"),
        ({"text": ["a"]}, "not a dict"),
        ([{"text": "a"}, {"text": object()}], "row 2, column `text`: a object"),
        ([{"score": float("inf")}], "row 1, column `score`"),
        ([{"text": "\ud800"}], "row 1, column `text`"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called `a`"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"a": [1]})), "the splits train; pass one"),
    ],
)
def test_what_is_not_rows_is_refused_with_its_place(rows: Any, message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        written(rows)
