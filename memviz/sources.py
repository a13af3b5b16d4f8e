"""From a name or a path to the model that it means."""

import importlib
import os
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from memviz import zoo
from memviz.core.formats import saved_kind
from memviz.core.graph import Graph
from memviz.core.run import Run
from memviz.core.workload import Workload, as_workload
from memviz.frameworks import dispatch
from memviz.frameworks.mxnet.document import Document
from memviz.support.errors import FileError, MemvizError, ModelError, suggestion
from memviz.support.files import read_json

T = TypeVar("T")

_NAMED = "memviz.frameworks.torch.named"
_CONFIG_FILES = ("config.json", "model_index.json")
_SIGNS_OF_A_CONFIG = {"model_type", "_class_name", "pretrained_cfg"}


def opened(workload: Workload) -> Workload:
    """With the model in place of its name. The user's inputs and options go before its own."""
    if isinstance(workload.model, Run):
        return workload.changed(model=workload.model.graph)
    is_named = isinstance(workload.model, str | os.PathLike)
    found = _find(os.fspath(workload.model)) if is_named else workload.model
    if isinstance(found, _Config):
        build = importlib.import_module(f"{_NAMED}.building").from_config
        built: Workload = build(
            found.settings, found.name, workload.inputs, training=workload.training
        )
        workload = built.changed(**workload.given)
    elif is_named:
        workload = as_workload(found, workload.inputs, workload.given)
    return dispatch.varied(workload)


def saved_run(name: Any) -> Run | None:
    """The run in that file, if it is one."""
    is_file = isinstance(name, str | os.PathLike) and os.path.isfile(os.path.expanduser(name))
    content = None
    with suppress(FileError):  # whoever opens it as something else will say why not
        content = read_json(name) if is_file else None
    return Run.from_document(content, name) if saved_kind(content) == "run" else None


def as_pair(case: Any) -> tuple[Any, Any]:
    """A model and its inputs, which may be None."""
    return case if isinstance(case, tuple) and len(case) == 2 else (case, None)


def is_preset_name(model: Any) -> bool:
    return isinstance(model, str) and model in zoo.names() and not Path(model).is_file()


def import_registrations(module: str) -> None:
    """Run a module, given by name or by path, for the Custom operators that it registers."""
    if module.endswith(".py"):
        _run_file(Path(module))
        return
    sys.path.append(os.getcwd())
    _users_code(f"Importing {module}", partial(importlib.import_module, module))


class _Config(NamedTuple):
    """Of a model of transformers', diffusers' or timm's."""

    settings: Any
    name: str


def _find(name: str) -> Workload | _Config:
    path = Path(name.removeprefix("hf:")).expanduser()
    for config in filter(os.path.isfile, (path / each for each in _CONFIG_FILES)):
        return _Config(read_json(config), path.resolve().name)
    if os.path.isfile(path):
        return _from_file(path)
    if name.startswith("hf:"):
        settings = importlib.import_module(f"{_NAMED}.hub").config_of(name.removeprefix("hf:"))
        return _Config(settings, name.removeprefix("hf:").rpartition("/")[2])
    if name.startswith("timm:"):
        return _Config({"architecture": name.removeprefix("timm:")}, name.removeprefix("timm:"))
    if os.path.isfile(symbol_file := Path(f"{path}-symbol.json")):
        return _from_file(symbol_file)
    if zoo.has(name):
        return zoo.workload(name)
    if match := re.fullmatch(r"(.+\.py):(\w+)", name):
        return _from_function(Path(match[1]).expanduser(), match[2])
    if (run := saved_run(name.rpartition(":")[0])) is not None:
        return Workload(run.graph_of(name.rpartition(":")[2]))
    if os.path.isdir(path):
        raise FileError(
            f"{name} is a folder with no config.json. Give the -symbol.json file in it."
        )
    raise ModelError(
        f"{name!r} is no file, no checkpoint prefix and no network of the zoo."
        + (suggestion(name, zoo.names()) or f" The zoo has {', '.join(zoo.names())}.")
    )


def _from_file(path: Path) -> Workload | _Config:
    if path.suffix == ".py":
        raise ModelError(f"Name the function that builds the model: {path}:FUNCTION.")
    content = read_json(path)
    if saved_kind(content) == "run":
        return Workload(Run.from_document(content, path).graph)
    if saved_kind(content):
        return Workload(Graph.from_document(content, path))
    is_config = isinstance(content, dict) and content.keys() & _SIGNS_OF_A_CONFIG
    if is_config or path.name in _CONFIG_FILES:
        return _Config(
            content, path.resolve().parent.name if path.stem.startswith("config") else path.stem
        )
    name = re.sub(r"(-symbol)?\.json(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    return Workload(Document.parse(content, path), name=name)


def _from_function(path: Path, name: str) -> Workload:
    """The function returns a model, a (model, inputs) pair or a Workload."""
    defined = _run_file(path)
    if not callable(function := defined.get(name)):
        public = [each for each in defined if callable(defined[each])]
        raise ModelError(f"{path} has no function {name!r}.{suggestion(name, public)}")
    built = as_pair(_users_code(f"{path}:{name}()", function))
    return opened(as_workload(*built, {})).usually(name=name)


def _run_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))  # its neighbours import as they do for a script
    run = partial(runpy.run_path, str(path), run_name=f"memviz_{path.stem}")
    return _users_code(f"Running {path}", run)


def _users_code(what: str, run: Callable[[], T]) -> T:
    try:
        return run()
    except MemvizError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{what} failed: {type(error).__name__}: {error}") from error
