"""pandas objects as arrays and lists, with their dtypes and indexes, for any release of pandas."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

#: JSON values, with arrays of numbers among the leaves.
Tree = Any
Convert = Callable[[Any], Any]


def write_values(values: pd.Series | pd.Index, cell: Convert) -> dict[str, Tree]:
    """Return a column without its labels. `cell` writes one Python object."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return {"array": values.to_numpy()}
    column = pd.Series(values.array, dtype=dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        levels = write_index(dtype.categories, cell)
        return {"codes": column.cat.codes.to_numpy(), "levels": levels, "ordered": bool(dtype.ordered)}
    if isinstance(dtype, pd.SparseDtype):
        return {"dense": write_values(column.sparse.to_dense(), cell), "fill": cell(dtype.fill_value)}
    numeric = getattr(dtype, "numpy_dtype", None)
    if numeric is not None and numeric.kind in "biuf":
        array = column.to_numpy(numeric, na_value=numeric.type(0))
        return {"array": array, "missing": column.isna().to_numpy(), "dtype": dtype.name}
    name = dtype.name
    if isinstance(dtype, pd.StringDtype) and name == "string":
        name = f"string[{dtype.storage}]"
    elif isinstance(dtype, pd.ArrowDtype):
        name = "utf8[pyarrow]" if name == "string[pyarrow]" else "object" if "<" in name else name
    return {"cells": [cell(value) for value in column.astype(object).tolist()], "dtype": name}


def read_values(tree: Mapping[str, Tree], cell: Convert) -> pd.Series:
    if "codes" in tree:
        levels = read_index(tree["levels"], cell)
        return pd.Series(pd.Categorical.from_codes(tree["codes"], levels, tree["ordered"]))
    if "dense" in tree:
        return pd.Series(
            pd.arrays.SparseArray(read_values(tree["dense"], cell), fill_value=cell(tree["fill"]))
        )
    if "missing" in tree:
        return pd.Series(tree["array"], dtype=tree["dtype"]).mask(tree["missing"])
    if "array" in tree:
        return pd.Series(tree["array"])
    column = pd.Series([cell(value) for value in tree["cells"]], dtype=object)
    # Before pandas 3, "str" would turn a missing value into the word "nan".
    return column.infer_objects() if tree["dtype"] == "str" else column.astype(tree["dtype"])


def write_index(index: pd.Index, cell: Convert) -> dict[str, Tree]:
    names = [cell(name) for name in index.names]
    if isinstance(index, pd.RangeIndex):
        return {"range": [index.start, index.stop, index.step], "names": names}
    levels = [write_values(index.get_level_values(k), cell) for k in range(index.nlevels)]
    tree = {"levels": levels, "names": names, "is_multi": isinstance(index, pd.MultiIndex)}
    return tree | {"freq": index.freqstr} if isinstance(index, pd.DatetimeIndex) and index.freq else tree


def read_index(tree: Mapping[str, Tree], cell: Convert) -> pd.Index:
    names = [cell(name) for name in tree["names"]]
    if "range" in tree:
        return pd.RangeIndex(*tree["range"], name=names[0])
    levels = [read_values(level, cell) for level in tree["levels"]]
    if tree["is_multi"]:
        return pd.MultiIndex.from_arrays(levels, names=names)
    if "freq" in tree:
        return pd.DatetimeIndex(levels[0], freq=tree["freq"], name=names[0])
    return pd.Index(levels[0], dtype=levels[0].dtype, name=names[0], tupleize_cols=False)


def write_series(series: pd.Series, cell: Convert) -> dict[str, Tree]:
    index = write_index(series.index, cell)
    return {"values": write_values(series, cell), "index": index, "name": cell(series.name)}


def read_series(tree: Mapping[str, Tree], cell: Convert) -> pd.Series:
    series = read_values(tree["values"], cell).set_axis(read_index(tree["index"], cell))
    series.name = cell(tree["name"])
    return series


def write_frame(frame: pd.DataFrame, cell: Convert) -> dict[str, Tree]:
    return {
        "values": [write_values(column, cell) for _, column in frame.items()],
        "index": write_index(frame.index, cell),
        "columns": write_index(frame.columns, cell),
    }


def read_frame(tree: Mapping[str, Tree], cell: Convert) -> pd.DataFrame:
    index, columns = (read_index(tree[axis], cell) for axis in ("index", "columns"))
    values = {k: read_values(column, cell) for k, column in enumerate(tree["values"])}
    return pd.DataFrame(values, pd.RangeIndex(len(index))).set_axis(index).set_axis(columns, axis=1)


def polars_types(frame: Any) -> dict[str, str] | None:
    """Return the kind of each column of a polars frame, which its pandas copy does not tell."""
    return None if frame is None else {name: str(kind.base_type()) for name, kind in frame.schema.items()}


def to_polars(frame: pd.DataFrame, types: Mapping[str, str] | None) -> Any:
    """Return the polars frame that `frame` was a copy of, if there was one and polars is installed."""
    if types is None or find_spec("polars") is None:
        return None
    import polars

    converted, casts = polars.from_pandas(frame), []
    for name in converted.columns:
        if types[name] == "Enum":
            levels = polars.Enum(list(frame[name].cat.categories))
            casts.append(polars.col(name).cast(polars.String).cast(levels))
        elif types[name].startswith(("Int", "UInt", "Date")) and types[name] != "Datetime":
            casts.append(polars.col(name).cast(getattr(polars, types[name])))
    return converted.with_columns(casts)
