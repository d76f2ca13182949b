"""The file format: a zip of one JSON record and its arrays. A pickle carries the same record."""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from smmissing import __version__
from smmissing.data.namespace import Portable
from smmissing.errors import DataError
from smmissing.results.base import Results
from smmissing.results.imputations import Imputations
from smmissing.storage.frames import Tree
from smmissing.storage.models import StoredModel
from smmissing.storage.plain import NotPlainError, Reader, Writer
from smmissing.storage.results import StoredImputations, StoredResult

#: Raise this when a stored record changes in a way that new fields with defaults do not cover.
FORMAT = 1
_RECORD = "record.json"
_DAMAGE = (AttributeError, EOFError, LookupError, NotImplementedError, TypeError, ValueError)
FilePath = str | os.PathLike[str]


class _RecordWriter(Writer):
    def _own(self, value: Any) -> tuple[str, Tree] | None:
        if isinstance(value, Imputations):
            return "imputations", {"stored": self.write(StoredImputations.of(value))}
        if isinstance(value, StoredModel):
            kind, tree = self._record(replace(value, names={}))
            tree["fields"]["names"]["items"] = [
                [name, self.write(v, name)] for name, v in value.names.items()
            ]
            return kind, tree
        if isinstance(value, Results):
            return "result", {"stored": self.write(StoredResult.of(value))}
        return self._stored_result(value) if isinstance(value, StoredResult) else super()._own(value)

    def _stored_result(self, stored: StoredResult) -> tuple[str, Tree] | None:
        """Leave out the attributes that are working objects."""
        attributes = []
        for name, each in stored.attributes.items():
            try:
                attributes.append([name, self.write(each)])
            except NotPlainError:
                if name in ("estimates", "description", "extras", "request"):
                    raise
                stored = replace(stored, working={**stored.working, name: {}})
        kind, tree = self._record(replace(stored, attributes={}))
        tree["fields"]["attributes"]["items"] = attributes
        return kind, tree


class _RecordReader(Reader):
    def __init__(self, carried: Mapping[str, Any], named: Mapping[str, Any], is_trusted: bool) -> None:
        super().__init__(carried, named)
        self._is_trusted = is_trusted

    def _node(self, node: Mapping[str, Tree]) -> Any:
        if node["$"] == "result":
            return StoredResult.build(self.read(node["stored"]), runs_formulas=self._is_trusted)
        if node["$"] == "imputations":
            return StoredImputations.build(self.read(node["stored"]))
        if node["$"] in ("library", "statsmodels", "distribution") and not self._is_trusted:
            return None
        return super()._node(node)


def _record(value: Results | Imputations, writer: Writer) -> dict[str, Tree]:
    return {"format": FORMAT, "written_by": __version__, "content": writer.write(value)}


def _require_known_format(record: Mapping[str, Tree]) -> None:
    if record["format"] > FORMAT:
        raise DataError(
            f"This was stored by smmissing {record['written_by']}, in format {record['format']}; version "
            f"{__version__} reads formats up to {FORMAT}. Upgrade smmissing to open it."
        )


def reduce_result(result: Results) -> tuple[Any, ...]:
    """Return what pickle stores: the record, and the user's own functions."""
    writer = _RecordWriter()
    return from_pickle, (_record(result, writer), Portable(writer.carried) if writer.carried else {})


def from_pickle(record: Mapping[str, Tree], carried: Mapping[str, Any]) -> Any:
    """Rebuild a result. Every pickle names this function, so it must stay here."""
    _require_known_format(record)
    return _RecordReader(carried, {}, True).read(record["content"])


def save(value: Results | Imputations, path: FilePath) -> None:
    """Write `value` to `path`, which is left as it was if `value` cannot be stored."""
    writer, packed, names = _RecordWriter(), io.BytesIO(), dict[bytes, str]()
    record = _record(value, writer)
    if writer.unwritable:
        raise DataError(
            f"The data or their index hold objects of type {writer.unwritable[0]}, which a file cannot "
            "store. Convert them to text or numbers, as with .astype(str)."
        )
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def write_array(array: np.ndarray) -> dict[str, str]:
            content = io.BytesIO()
            np.save(content, array, allow_pickle=False)
            digest = hashlib.sha256(content.getbuffer()).digest()
            if digest not in names:
                names[digest] = f"arrays/{len(names)}.npy"
                archive.writestr(names[digest], content.getvalue())
            return {"$": "array", "file": names[digest]}

        archive.writestr(_RECORD, json.dumps(record, default=write_array, allow_nan=False))
    Path(path).write_bytes(packed.getbuffer())


def _read_archive(content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:

        def read_array(node: dict[str, Any]) -> Any:
            if node.get("$") != "array":
                return node
            return np.load(io.BytesIO(archive.read(node["file"])), allow_pickle=False)

        text = archive.read(_RECORD)
        _require_known_format(json.loads(text))
        return json.loads(text, object_hook=read_array)["content"]


def load(path: FilePath, *, functions: Mapping[str, Any] | None = None, trusted: bool = True) -> Any:
    """Open a saved result or set of imputations, or a pickle made by version 0.3.0.

    A formula is Python code, and loading a result evaluates its formulas. So a file can run any code, as a
    pickle can. Open one from an unknown source with ``trusted=False``.

    Parameters
    ----------
    path : str or path
    functions : dict, optional
        Your own functions that the model used, by name. A file holds their names alone.
    trusted : bool
        With False, evaluate no formula and refuse pickles. The result then has its estimates, tests, summary
        and imputations, but nothing that needs the model, such as predictions.

    Returns
    -------
    Results or Imputations
        Or whatever a pickle held.

    Examples
    --------
    >>> import smmissing as smm, tempfile
    >>> result = smm.ols("Ozone ~ Wind", smm.datasets.load("airquality")).fit("cc")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/ozone.smm")
    ...     smm.load(f"{folder}/ozone.smm").params.equals(result.params)
    True
    """
    content = Path(path).read_bytes()
    is_pickle = content.startswith(pickle.PROTO)
    if is_pickle and not trusted:
        raise DataError(f"{path} is a pickle, which can run any code. It is opened only with trusted=True.")
    try:
        if is_pickle:
            from smmissing.storage.migration import open_pickle

            return open_pickle(content)
        return _RecordReader({}, functions or {}, trusted).read(_read_archive(content))
    except DataError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError) as error:
        raise DataError(
            f"{path} cannot be read: it is damaged, or was not made by smmissing's save "
            f"({type(error).__name__}: {error})."
        ) from error
