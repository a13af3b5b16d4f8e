"""The `memviz` command, from the checkout and from a wheel."""

import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import numba
import pytest
from command import answer, run
from nbformat.sign import NotebookNotary
from numba.core import caching

import memviz as mv
from memviz import lab
from memviz.support.compiled import compiled

FIGURES = {"peak_bytes", "live_bytes", "total_bytes", "recompute", "slowdown"}
FIGURES |= {"parameters", "assumed"}


def test_report(resnet50):
    report = answer(
        "report", "resnet-50", "--batch", 8, "--dtype", "float16", "--optimizer", "adam"
    )
    profile = mv.simulate(resnet50.at(batch=8, dtype="float16", optimizer="adam"))
    assert report == profile.figures() | {
        "parameters": resnet50.parameters,
        "assumed": "Assumed: Adam; MXNet.",
    }
    assert "Predicted peak 4.78 GiB" in run("report", "resnet-50").stdout


def test_fit():
    found = answer("fit", "resnet-50", "--capacity", "8GiB", "--effort", "quick")
    assert found.keys() == FIGURES | {"batch", "planned_batch"}
    assert found["total_bytes"] <= 8 << 30
    assert found["planned_batch"] > 3 * found["batch"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report resnet200", "Did you mean 'resnet-200'"),
        ("report resnet-50 --shape data=3,a", "Input 'data' cannot have the shape"),
        ("report resnet-50 --batch 0", "The batch must be"),
        ("report resnet-50 --dtype int4", "Unknown dtype"),
        ("report resnet-50 --plan absent.json", "Cannot read absent.json"),
        ("plan resnet-50 --budget 1MiB --effort quick", "The least reached"),
        ("fit resnet-50 --capacity lots", "neither a size"),
        ("report resnet-50 --device tpu", "Unknown device"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(arguments, message):
    done = run(*arguments.split(), "--json")
    said = [each for each in done.stderr.splitlines() if each.strip() and "Searching" not in each]
    assert (done.returncode, done.stdout, len(said)) == (2, "", 1)
    assert message in done.stderr


def test_a_plan_goes_into_a_pipe_or_standard_output_and_replaces_neither(tmp_path, resnet50):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        content = threads.submit(pipe.read_bytes)
        (plan := mv.stage_plan(resnet50, [2, 2, 2, 2])).save(pipe)
    assert pipe.is_fifo()
    assert json.loads(content.result())["plan"]["recomputed"] == sorted(plan.recomputed)

    (log := tmp_path / "log").write_text("earlier\n")
    command = [sys.executable, "-m", "memviz", "plan", "vgg-fcn", "--effort", "quick"]
    with log.open("a") as output:
        subprocess.run([*command, "--out", "/dev/stdout"], stdout=output, check=True)
    earlier, saved = log.read_text().splitlines()
    assert (earlier, json.loads(saved)["format"]) == ("earlier", "memviz-plan")


def test_a_loop_is_compiled_where_nothing_can_be_cached(monkeypatch):
    def double(number):
        return 2 * number

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", lambda _: os.mkdir(os.devnull))
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert compiled(double)(21) == 42


@pytest.mark.slow
def test_after_compiling_ahead_nothing_compiles():
    program = """
import memviz as mv, numba.core.event
from memviz import lab
lab.compile_ahead()
with numba.core.event.install_recorder("numba:compile") as recorder:
    mv.explore("resnet-50").exploration.frontier
    mv.fit("torch:gpt2", "T4", effort="quick")
print(lab.is_cache_complete(), len(recorder.buffer))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True 0\n"


def test_notebooks_are_renewed_unless_they_were_edited(tmp_path, monkeypatch):
    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr(lab, "bundled", lambda _: shipped)
    for release in ("old", "new", "new"):
        for name in "abc":
            nbformat.write(
                nbformat.v4.new_notebook(metadata={"of": release}), shipped / f"{name}.ipynb"
            )
        edited, untouched, deleted = lab.hand_out_notebooks(tmp_path / "work")
        if release == "old":
            edited.write_text("mine")
            deleted.unlink()
    assert edited.read_text() == "mine"
    for notebook in (nbformat.read(each, 4) for each in (untouched, deleted)):
        assert notebook.metadata.of == "new"
        assert NotebookNotary().check_signature(notebook)


@pytest.mark.slow
def test_a_wheel_works_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    away["env"]["JUPYTER_DATA_DIR"] = str(tmp_path / "data")
    program = "import memviz as mv; mv.explore('resnet-50'); print(mv.zoo.graph_path('resnet-50'))"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True, **away
    )
    assert str(tmp_path / "site/memviz/data") in done.stdout
    assert run("lab", "--version", **away).returncode == 0
    assert len(list((tmp_path / "memviz-notebooks").glob("*.ipynb"))) == 13


def test_the_reference_names_the_whole_interface():
    reference = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    assert [name for name in mv.__all__ if f"`{name}" not in reference] == []
