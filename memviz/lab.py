"""The notebooks in a working folder, and JupyterLab on it."""

import hashlib
import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import memviz as mv
from memviz.frameworks import worker
from memviz.support.cards import USUAL_CARD, card_named
from memviz.support.compiled import is_cache_complete
from memviz.support.errors import DeviceError, FileError
from memviz.support.files import bundled, read_json, write_file
from memviz.support.progress import progress_bar

_MOST_SECONDS = 600
_RECORD = ".memviz-notebooks.json"
"""The digest of each notebook as it was handed out, which tells an edited one from an old one."""


def hand_out_notebooks(folder: Path) -> list[Path]:
    """Add the notebooks that are missing, and renew those never edited. Return all, in order."""
    originals = sorted(bundled("notebooks").glob("*.ipynb"))
    if folder.resolve() == bundled("notebooks").resolve():
        return originals
    handed_out = {}
    with suppress(FileError, TypeError, ValueError):
        handed_out = dict(read_json(folder / _RECORD))
    for original in originals:
        copy = folder / original.name
        if not copy.exists() or _is_as(copy, handed_out):
            write_file(copy, original.read_bytes())
            handed_out[copy.name] = _digest(original)
    _trust(copy for copy in (folder / e.name for e in originals) if _is_as(copy, handed_out))
    for name in handed_out.keys() - {each.name for each in originals}:  # it has a new number
        if (copy := folder / Path(name).name).is_file() and _digest(copy) == handed_out[name]:
            copy.unlink()
    write_file(folder / _RECORD, json.dumps(handed_out, indent=1).encode())
    return [folder / original.name for original in originals]


def _is_as(copy: Path, handed_out: dict[str, str]) -> bool:
    return copy.is_file() and _digest(copy) == handed_out.get(copy.name)


def _trust(notebooks: Iterable[Path]) -> None:
    """As `jupyter trust` does. A reload would turn an untrusted notebook's explorers into text."""
    nbformat = importlib.import_module("nbformat")
    notary = importlib.import_module("nbformat.sign").NotebookNotary()
    for path in notebooks:
        notary.sign(nbformat.read(path, nbformat.NO_CONVERT))


def compile_ahead() -> None:
    """Fill numba's cache, once after an install, so that no cell waits for the compiler."""
    importlib.import_module("memviz.planning.search")
    if is_cache_complete():
        return
    print("Compiling, which happens only once.", file=sys.stderr)
    jobs = (_first_plan, _first_views)
    with (
        ThreadPoolExecutor(len(jobs)) as threads,
        progress_bar("Compiling", len(jobs), "part") as bar,
    ):
        for _ in threads.map(lambda job: list(worker.stream(job, {}, _MOST_SECONDS)), jobs):
            bar.update()


def _first_plan() -> Iterator[None]:
    mv.search_plan(mv.zoo.graph("vgg-fcn"), effort="quick", progress=False)
    yield


def _first_views() -> Iterator[None]:
    importlib.import_module("matplotlib.pyplot")  # which lists the fonts
    for graph in map(mv.zoo.graph, ("torch:gpt2", "tensorflow:resnet-50", "vgg-fcn")):
        mv.simulate(graph).iteration_within(None)
        mv.lower_bound(graph)
        yield


def open_lab(notebook: Path, arguments: list[str]) -> NoReturn:
    """Become JupyterLab, rooted at the notebook's folder."""
    from jupyterlab.labapp import LabApp

    # Defaults that keep the news prompt off the controls. The user's own settings come first.
    folders = [os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).with_name("jupyter"))]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, folders))
    os.chdir(notebook.parent)
    start = f"--LabApp.default_url=/lab/tree/{notebook.name}"
    sys.argv[1:] = [start, "--allow-root", *arguments]  # as most containers need
    sys.exit(LabApp.launch_instance())  # type: ignore[no-untyped-call]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext memviz.lab` gives two lines, which take packages or `rehearsals`.

    `%uses` says how to get those that are missing. A cell that begins with `%needs` is skipped
    without them.
    """
    shell.input_transformers_cleanup.append(_unless_missing)
    shell.register_magic_function(_uses, "line", "uses")


def _uses(line: str) -> None:
    if missing := [each for each in line.split() if not _is_installed(each)]:
        print(f"Some cells will be skipped without {', '.join(missing)}. {_way_to_get(missing)}")


def _is_installed(package: str) -> bool:
    return sys.modules.get(package, True) is not None and find_spec(package) is not None


def _way_to_get(packages: list[str]) -> str:
    if "mxnet" in packages:
        return "MXNet needs Python 3.11 on Linux or an Intel Mac, where `make lab` installs it."
    return f"Run this in a cell, and restart the kernel:\n%pip install {' '.join(packages)}"


def _unless_missing(lines: list[str]) -> list[str]:
    if not (lines and lines[0].startswith("%needs ")):
        return lines
    for package in lines[0].split()[1:]:
        try:
            _require(package)
        except (ImportError, OSError, AttributeError, DeviceError) as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == package
            why = ". The first cell says how to get it." if is_absent else f" ({error})."
            return [f"print({f'Skipped: this cell needs {package}{why}'!r})\n"]
    return ["\n", *lines[1:]]


def _require(package: str) -> None:
    if package == "rehearsals":
        rehearsal = importlib.import_module("memviz.frameworks.torch.rehearsal")
        rehearsal.environment(card_named(USUAL_CARD))
    else:
        importlib.import_module(package)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
