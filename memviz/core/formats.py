"""Records as JSON with a format version. No other file knows about earlier versions."""

from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np

from memviz.support.errors import FileError
from memviz.support.files import FilePath, write_file

T = TypeVar("T")

FORMAT_VERSIONS = {"graph": 6, "plan": 5, "measurement": 5, "timeline": 2, "run": 1}


def saved_kind(document: Any) -> str | None:
    """What memviz saved in this JSON document, if it did."""
    name = document.get("format") if isinstance(document, dict) else None
    return next((kind for kind in FORMAT_VERSIONS if name == f"memviz-{kind}"), None)


def encoded(record: object) -> bytes:
    return msgspec.json.encode(record, enc_hook=np.ndarray.tolist, order="deterministic")


def _integers(_: object, items: Any) -> Any:
    return np.array(msgspec.convert(items, list[int]), dtype=np.int64)


def decoded(content: bytes, record_type: type[T]) -> T:
    """Of what `encoded` has just made."""
    return msgspec.json.decode(content, type=record_type, dec_hook=_integers)


def save_record(path: FilePath, kind: str, record: object) -> None:
    document = {"format": f"memviz-{kind}", "version": FORMAT_VERSIONS[kind], kind: record}
    write_file(path, encoded(document) + b"\n")


def open_record(document: Any, path: FilePath, kind: str, record_type: type[T]) -> T:
    """The record that `save_record` wrote, with its kind, version and types checked."""
    found = saved_kind(document)
    if found != kind:
        instead = f"a saved {found}" if found else "other JSON"
        raise FileError(f"{path} is not a saved {kind}: it is {instead}.")
    if (version := document.get("version")) not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise FileError(
            f"{path} has {kind} format {version!r:.20}, and this memviz reads formats "
            f"1 to {FORMAT_VERSIONS[kind]}. If a later memviz saved it, upgrade."
        )
    record = document.get(kind)
    if version < FORMAT_VERSIONS[kind] and kind in _MIGRATIONS and isinstance(record, dict):
        record = _MIGRATIONS[kind](record)
    try:
        return msgspec.convert(record, record_type, dec_hook=_integers)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise FileError(f"{path} is a damaged {kind}: {error}.") from None


def _with_a_setup(graph: dict[str, Any]) -> dict[str, Any]:
    """Up to version 5 its parts lay among the graph's own fields, and had other defaults."""
    moved = (
        "optimizer traced_updates master_weights keep_output sharding cards policy device gpu "
        "capability expandable_segments version"
    )
    saved = {name: graph[name] for name in moved.split() if graph.get(name) is not None}
    gpu = _with_its_size(saved.get("gpu", ""))
    setup = {"optimizer": "sgd", "keep_output": False} | saved | {"gpu": gpu, "traced_for": gpu}
    with suppress(
        TypeError, ValueError, LookupError
    ):  # a damaged file is refused as it is converted
        setup |= _as_it_was_traced(graph) if graph["framework"] == "torch" else {}
    return graph | {"setup": setup}


def _as_it_was_traced(graph: dict[str, Any]) -> dict[str, Any]:
    """These two were not noted, but the step shows them."""
    tensors, operators = (graph["topology"][name] for name in ("tensors", "operators"))
    casts = (
        tensors[each["outputs"][0]] for each in operators if ":weight_cast#" in each.get("key", "")
    )
    return {
        "accumulate": any(role == "parameter gradient" for _, role, _ in tensors),
        "autocast": next((graph["types"][kind]["dtype"] for _, _, kind in casts), ""),
    }


def _with_choices(plan: dict[str, Any]) -> dict[str, Any]:
    """Up to version 4 a setting had only what was chosen in the explorer."""
    if not isinstance(setting := plan.get("setting"), dict):
        return plan
    setting = {name: _with_its_size(each) for name, each in setting.items()}
    chosen = {name: each for name, each in setting.items() if name not in ("capacity", "allocator")}
    return plan | {"setting": setting | {"chosen": chosen}}


def _with_its_size(card: Any) -> Any:
    """Up to then memviz knew one size of each of these."""
    sizes = {"RTX 3060": " 12GB", "RTX 3080": " 10GB", "RTX 4060 Ti": " 16GB"}
    return card + sizes.get(card, "") if isinstance(card, str) else card


_MIGRATIONS = {"graph": _with_a_setup, "plan": _with_choices}
"""All other changes have only added optional fields."""
