"""The `memviz` command on symbols and blocks."""

import engine
import pytest
from command import answer, answer_here, run
from engine import MIB
from networks import sym

import memviz as mv


@pytest.fixture
def model(small, tmp_path):
    small[0].save(str(tmp_path / "net-symbol.json"))
    return [tmp_path / "net", "--shape", "data=4x3x64x64"]


def test_a_saved_plan_gives_the_same_peak_and_its_symbol_trains_in_it(model, tmp_path):
    plan, symbol, large = tmp_path / "plan.json", tmp_path / "planned.json", ["--batch", 1024]
    found = answer_here(
        "plan",
        *model,
        *large,
        "--effort",
        "quick",
        "--budget",
        "600MiB",
        "--out",
        plan,
        "--save-symbol",
        symbol,
    )
    assert (
        found
        == answer_here("report", *model, *large, "--plan", plan)
        == answer_here("report", symbol, *model[1:], *large)
    )
    assert (
        engine.pool_mib(sym.load(str(symbol)), {"data": (1024, 3, 64, 64)})
        == found["peak_bytes"] // MIB
        <= 600
    )
    briefly = ["--batch", 4, "--device", "cpu", "--steps", 1]
    measured = answer("measure", *model, "--plan", plan, *briefly)
    assert measured.pop("origin") == "measured"
    assert measured.keys() == {"predicted_bytes", "measured_bytes", "gradient_error", "device"}
    assert (measured["measured_bytes"], measured["gradient_error"]) == (
        measured["predicted_bytes"],
        0,
    )


def test_what_a_model_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "net.py").write_text(
        "import mxnet as mx\nprint('hello')\nbuild = lambda: mx.gluon.nn.Dense(3)"
    )
    assert answer("report", "net.py:build", "--shape", "2,4", cwd=tmp_path)["parameters"] == 15


def test_every_switch_reaches_the_trace(model, small):
    flags = ["--frozen", "stem*", "--frozen", "stage1*", "--master-weights", "--dtype", "fp16"]
    options = {"frozen": ["stem*", "stage1*"], "master_weights": True, "dtype": "float16"}
    for words, meant in ((flags, options), (["--inference"], {"training": False})):
        expected = mv.simulate(mv.trace(*small[:2], **meant)).total_bytes
        assert answer_here("report", *model, *words)["total_bytes"] == expected
        assert expected != mv.simulate(small[2]).total_bytes
    assert "real has no meaning for a model from MXNet" in run("report", *model, "--real").stderr
