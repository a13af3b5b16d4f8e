"""A rehearsal downloads as usual, and sends nothing: its weights and losses are made up."""

import io
import os
import re
import socket
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import Mock
from weakref import WeakSet

import wrapt

_ANY_REQUEST = re.compile(rb"[A-Z]{3,7} \S+ HTTP/")
_READS = re.compile(r"(GET|HEAD|OPTIONS|CONNECT) |POST \S*/paths-info/")
"""The hub's list of files is asked for with a POST."""
_ACCEPTED = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "sqlite:///rehearsal-mlflow.db",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # it writes from threads of its own, and so into the shadow
}
_DOWNLOADERS = {
    "huggingface_hub.file_download": [
        "hf_hub_download",
        "_cache_commit_hash_for_specific_revision",  # without it, nothing is found offline
    ],
    "datasets.load": ["load_dataset"],
    "torch.hub": ["_get_cache_or_reload"],
    "torchvision.datasets.utils": ["download_url", "extract_archive"],
}
_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")
_OF_THE_SHADOW = ("LD_PRELOAD", "LD_LIBRARY_PATH", "MEMVIZ_SHADOW", "MEMVIZ_UNSHADOWED")
_HUB_WRITERS = ["create_repo", "create_commit", "upload_folder", "preupload_lfs_files"]
_reading = WeakSet[Any]()
"""The connections on which a request to read has begun."""

Wrapper = Callable[[Any, Any, Any, Any], Any]
"""Is given the function, its object, and its positional and keyword arguments."""


def withhold() -> None:
    os.environ.update(_TRACKERS_OFF)
    for module, names in _DOWNLOADERS.items():
        wrap_on_import(module, names, _downloading)
    wrap_on_import("torch.hub", ["download_url_to_file"], _downloading_to_a_cache)
    wrap_on_import("urllib.request", ["urlretrieve"], _downloading_to_a_cache)
    wrap_on_import("subprocess", ["Popen.__init__"], _with_the_shadow)
    wrap_on_import("wandb", ["init"], lambda init, _, a, k: init(*a, **k | {"mode": "disabled"}))
    writers = [f"HfApi.{name}" for name in _HUB_WRITERS]
    wrap_on_import("huggingface_hub.hf_api", [*writers, *_HUB_WRITERS], _hub_accepts)
    wrap_on_import("http.client", ["HTTPConnection.putrequest"], _connection_accepts)
    for name in ("httpx", "httpx2"):
        wrap_on_import(name, ["HTTPTransport.handle_request"], partial(_transport_accepts, name))
    senders = [f"socket.{name}" for name in ("send", "sendall", "sendto", "sendfile")]
    wrap_on_import("socket", senders, _only_reads)
    wrap_on_import("ssl", ["SSLSocket.send", "SSLSocket.write", "SSLObject.write"], _only_reads)


def wrap_on_import(module: str, names: list[str], wrapper: Wrapper) -> None:
    """Those of the names that the installed release has."""

    def wrap(imported: Any) -> None:
        for name in names:
            owner, _, own = name.rpartition(".")
            if hasattr(getattr(imported, owner, None) if owner else imported, own):
                wrapt.wrap_function_wrapper(imported, name, wrapper)

    wrapt.register_post_import_hook(wrap, module)


def _downloading(download: Any, _: Any, args: Any, kwargs: Any) -> Any:
    from memviz.frameworks import standin  # it brings NumPy, whose threads the script may set

    with standin.downloading():
        return download(*args, **kwargs)


def _downloading_to_a_cache(download: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Elsewhere, a kept archive would make the next run skip the unpacking that was not kept."""
    target = (*args[1:], kwargs.get("dst") or kwargs.get("filename") or "")[0]
    caches = filter(None, ("~/.cache", *map(os.environ.get, _CACHES)))
    if any(Path(target).resolve().is_relative_to(Path(e).expanduser().resolve()) for e in caches):
        return _downloading(download, None, args, kwargs)
    return download(*args, **kwargs)


def _with_the_shadow(start: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """A program that lacked it would be ended at its first write."""
    if (given := kwargs.get("env")) is not None:
        needed = {
            name: each for name, each in os.environ.items() if name.startswith(_OF_THE_SHADOW)
        }
        kwargs = kwargs | {"env": needed | dict(given)}
    return start(*args, **kwargs)


def _hub_accepts(write: Any, _: Any, args: Any, kwargs: Any) -> Any:
    hub = import_module("huggingface_hub.hf_api")
    address = f"{hub.constants.ENDPOINT}/{kwargs.get('repo_id') or args[0]}"
    if "/" not in (kwargs.get("repo_id") or args[0]):
        address = "/rehearsal/".join(address.rsplit("/", 1))
    if write.__name__ == "create_repo":
        return hub.RepoUrl(address)
    commit = hub.CommitInfo(f"{address}/commit/0", "", "", "0")
    return Mock(result=lambda *_, **__: commit) if kwargs.get("run_as_future") else commit


def _connection_accepts(begin: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    method, address = (*args, kwargs.get("method"), kwargs.get("url"))[:2]
    if not _READS.match(f"{method} {address}"):
        if connection.sock:
            connection.sock.close()
        connection.sock = Mock(makefile=lambda *_, **__: io.BytesIO(_ACCEPTED))
    return begin(*args, **kwargs)


def _transport_accepts(library: str, send: Any, _: Any, args: Any, kwargs: Any) -> Any:
    request = args[0] if args else kwargs["request"]
    if _READS.match(f"{request.method} {request.url}"):
        return send(request)
    return import_module(library).Response(200, json={})


def _only_reads(send: Any, connection: Any, args: Any, kwargs: Any) -> Any:
    """What has come this far cannot be answered in the server's name, and so fails."""
    start = b"" if send.__name__ == "sendfile" else bytes(memoryview(args[0]).cast("B")[:2048])
    if _READS.match(start.decode("latin-1")):
        _reading.add(connection)
    elif getattr(connection, "family", None) != socket.AF_UNIX:
        is_encrypted = start[:3] in (b"\x16\x03\x01", b"\x16\x03\x03")  # and was seen before that
        if is_encrypted:
            _reading.add(connection)
        elif connection not in _reading or _ANY_REQUEST.match(start):
            raise PermissionError("A rehearsal sends nothing, since its values are made up.")
    return send(*args, **kwargs)
