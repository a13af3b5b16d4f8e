"""`run` and `record`, held against the same scripts run alone."""

import gc
import http.server
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import command
import psutil
import pytest
import torch
from torch import nn

import memviz as mv
from memviz.frameworks import standin
from memviz.frameworks.script.launch import launch
from memviz.frameworks.script.reports import Request
from memviz.support.cards import card_named

SCRIPTS = Path(__file__).parent / "scripts"
LOOP = SCRIPTS / "loop.py"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines_marked(script, word):
    lines = enumerate(script.read_text().splitlines(), 1)
    return [f"{script.name}:{number}" for number, line in lines if line.endswith(f"# {word}")]


def alone(*arguments, gpu=None):
    settings = standin.environment(card_named(gpu)) if gpu else {}
    words = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(words, env=os.environ | settings, text=True)


def peaks_in(output):
    return tuple(map(int, re.search(r"^peak (\d+) (\d+)", output, re.M).groups()))


def written(text):
    Path("train.py").write_text(text)
    return "train.py"


def phases_of(run):
    return set(run.timeline.steps.phases.values) - {"before"}


def test_from_a_script_that_fails_to_one_that_fits(capfd):
    done = command.run("run", "--gpu", "T4", "--out", "run.json", "--html", "p.html", LOOP, 768, 99)
    failed, [line] = mv.Run.load("run.json"), lines_marked(LOOP, "forward")
    assert (done.returncode, failed.fits, failed.steps) == (1, False, 2)
    assert "does not fit, by " in done.stdout and "Traceback" not in done.stderr
    assert f"memory at loop.py:{int(line[8:]) + 1}, in the forward" in failed.problem
    assert failed.timeline.reserved_bytes > failed.room_bytes and "a plan" in failed.advice
    assert failed.problem in Path("p.html").read_text()
    assert phases_of(failed) == {"loading", "forward", "backward", "optimizer"}
    holders = failed.timeline.holders()["tensor"].tolist()
    assert {f"net.*.*: {line}", "net.*.*.weight.exp_avg"} <= set(holders)

    graph = mv.trace("run.json")
    assert [each.name for each in graph.setup.held] == ["the last iteration's results"]
    assert (graph.batch, graph.setup.autocast, graph.doubts) == (768, "float16", ())
    smaller, _ = peaks_in(alone(LOOP, 40, 3, gpu="T4"))
    predicted = mv.simulate(graph.at(batch=40)).iteration.allocated_bytes
    assert predicted == pytest.approx(smaller, rel=0.01)

    plan = mv.fit(failed, "T4", effort="quick").plan
    mended = mv.run(LOOP, [768, 3], gpu="T4", plan=plan, steps=None)
    assert mended.fits and mended.timeline.origin.label == "rehearsed (CUDA)"
    timeline = mended.timeline
    assert (timeline.allocated_bytes, timeline.reserved_bytes) == peaks_in(capfd.readouterr().out)
    predicted = mv.simulate(graph, plan).iteration.allocated_bytes
    assert predicted == pytest.approx(timeline.allocated_bytes, rel=0.01)


@pytest.mark.parametrize(
    "step", ["logits = net(x); loss = spread(logits)", "logits, loss = (y := net(x)), spread(y)"]
)
def test_the_last_logits_are_predicted_to_go_when_the_script_lets_them(step):
    text = f"""import torch
net, x = torch.nn.Linear(64, 4096).cuda(), torch.empty(8192, 64, device="cuda")
optimizer = torch.optim.SGD(net.parameters())
def spread(logits):
    return (logits + 1 + 2 + 3).sum()
for _ in range(9):
    optimizer.zero_grad()
    {step}
    loss.backward()
    optimizer.step()
"""
    run = mv.run(written(text), gpu="T4")
    predicted = mv.simulate(run.graph).iteration
    assert predicted.allocated_bytes == pytest.approx(run.timeline.allocated_bytes, rel=0.01)
    assert predicted.reserved_bytes == pytest.approx(run.timeline.reserved_bytes, rel=0.01)


def test_a_loop_that_fails_only_in_its_third_step_is_predicted_to_fail():
    run = mv.run(LOOP, [560, 99], gpu="T4")
    assert run.fits is False and "of step 3" in run.problem
    assert run.timeline.allocated_bytes < 0.95 * run.room_bytes
    assert mv.simulate(run.graph).iteration_within(run.room_bytes) is None


def test_an_input_that_is_its_own_label_counts_once():
    text = """import torch
net = torch.nn.Sequential(torch.nn.Linear(4096, 8), torch.nn.Linear(8, 4096)).cuda()
x, optimizer = torch.empty(8192, 4096, device="cuda"), torch.optim.SGD(net.parameters())
for _ in range(9):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(net(x), x).backward()
    optimizer.step()
"""
    run = mv.run(written(text), gpu="T4")
    predicted = mv.simulate(run.graph).iteration.allocated_bytes
    assert predicted == pytest.approx(run.timeline.allocated_bytes, rel=0.01)


def test_a_real_run_trains_bit_for_bit_as_it_does_alone_and_under_a_plan(capfd):
    expected = alone(LOOP, 32, 6)
    plain = mv.run(LOOP, [32, 6], steps=None)
    assert capfd.readouterr() == (expected, "")
    plan = mv.search_plan(plain.graph, effort="quick")
    planned = mv.run(LOOP, [32, 6], steps=None, plan=plan)
    assert capfd.readouterr().out == expected
    assert (plain.fits, plain.steps, plain.timeline.origin.label) == (True, 6, "recorded (CPU)")
    assert planned.timeline.allocated_bytes < 0.6 * plain.timeline.allocated_bytes
    predicted = mv.simulate(plain.graph).iteration.allocated_bytes
    assert predicted == pytest.approx(plain.timeline.allocated_bytes, rel=0.03)


def test_a_run_on_the_cpu_gives_the_graph_for_a_card():
    text = """import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.GELU()).to(device)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(4096 if device == "cuda" else 8, 512, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print("peak", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
"""
    run = mv.run(written(text), gpu="T4", device="cpu")
    assert run.fits is None and "predicted" in run.problem and run.timeline.origin.device == "cpu"
    predicted = mv.simulate(run.graph.at(batch=4096)).iteration.allocated_bytes
    assert predicted == pytest.approx(peaks_in(alone("train.py", gpu="T4"))[0], rel=0.01)


def test_a_shortage_keeps_no_tensor_alive(capfd):
    text = """import gc, torch
gc.disable()
def twice(rows):
    return rows + 1
twice(torch.empty(10 << 30, dtype=torch.uint8, device="cuda"))
print("left", torch.cuda.memory_allocated())
"""
    assert mv.run(written(text), gpu="T4").fits is False
    assert "left 0" in capfd.readouterr().out


def test_a_script_that_ends_by_itself_still_gets_its_ways_out():
    text = """import torch
layers = (torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()) for _ in range(8))
model = torch.nn.Sequential(*layers).cuda()
model(torch.empty(1 << 18, 1024, device="cuda")).sum().backward()
"""
    run = mv.run(written(text), gpu="T4")
    assert run.fits is False and run.ways["a plan"].fits and run.ways.cheapest.change in run.advice
    run.save("run.json")
    assert mv.ways_out("run.json") == run.ways


def test_what_a_plan_makes_again_is_said_to_be_for_a_layer_and_not_in_it():
    graph = mv.zoo.graph("resnet-50")
    run = mv.Run.load(Path(__file__).parent / "samples/run-1.json")
    run.timeline = mv.simulate(graph, mv.classics.sqrt_segments(graph)).timeline
    [again] = [each for each in run.sentences() if "recomputed feature maps" in each]
    assert " for stage" in again


def test_a_plan_for_another_model_is_refused():
    graph = mv.trace(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), (torch.ones(99, 8),))
    with pytest.raises(mv.PlanError, match="another model"):
        mv.run(LOOP, [2, 99], plan=graph.plan_for(graph.select("*")))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_one_rank_is_rehearsed_and_its_graph_predicts_it(engine):
    run = mv.run(LOOP, [8, 99, engine], gpu="A100-80GB", cards=4)
    assert (run.fits, run.graph.sharding, run.graph.cards) == (True, engine, 4)
    parts = run.timeline.breakdown()["bytes"]
    whole = 2 * 4 * run.graph.parameters
    assert parts["optimizer state"] == pytest.approx(whole / (1, 4)[engine == "fsdp"], rel=0.01)
    predicted = mv.simulate(run.graph).iteration.allocated_bytes
    assert predicted == pytest.approx(run.timeline.allocated_bytes, rel=0.03)


def test_fsdp_1_has_a_verdict_and_says_why_it_has_no_graph():
    run = mv.run(LOOP, [8, 99, "fsdp1"], gpu="A100-80GB", cards=4)
    assert run.fits and run.timeline.breakdown()["bytes"]["optimizer state"] < 12 * MIB
    with pytest.raises(mv.ModelError, match="FSDP 1"):
        mv.trace(run)


def test_only_reads_that_steer_the_work_rule_out_a_verdict(capfd):
    script = SCRIPTS / "reading.py"
    report, status, *_ = launch([str(script)], Request("reading", gpu="T4"), {})
    named = [re.search(r"reading.py:\d+", each)[0] for each in report.doubts]
    assert status == 0 and sorted(named) == sorted(lines_marked(script, "decides"))
    assert report.worst_cases == lines_marked(script, "selects")
    printed = capfd.readouterr().out.splitlines()
    assert {"steps under a scaler 1", "known True True", "selected 64", "generated 5"} <= set(
        printed
    )
    assert printed[-4:] == [f"expert {number} 32" for number in range(4)]


def test_a_rehearsal_changes_no_file_sends_nothing_and_holds_no_weights(capfd, tmp_path):
    requests = []

    class Server(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline.split()[0])
            return super().parse_request()

        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\ndownloaded")

    kept = dict.fromkeys(("trained.pt", "earlier/model.pt", "cache/mine.pt"), "a week of training")
    for name, text in kept.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        run = mv.run(SCRIPTS / "spoiling.py", [address], gpu="T4", steps=None)
        server.shutdown()
    output = capfd.readouterr()
    assert run.fits, output.err
    assert requests == [b"GET"] * 4
    files = {str(each): each.read_text() for each in Path().rglob("*") if each.is_file()}
    assert files == kept | {"cache/hub/weights.bin": "downloaded"}
    assert run.timeline.breakdown()["bytes"]["weights"] > 4900 * MIB
    assert int(re.search(r"VmHWM:\s*(\d+)", output.out)[1]) << 10 < 2000 * MIB


def test_trainers_later_evaluation_and_longest_batch_are_part_of_the_verdict():
    run = mv.run(SCRIPTS / "trainer.py", [512], gpu="T4")
    assert run.fits is False and "trainer.py:27, in evaluation" in run.problem
    assert run.steps < 20 and "eval_accumulation_steps" in run.advice
    logits = 512 * 512 * 8000 * 4  # all are gathered, and copied to add the last
    assert run.timeline.allocated_bytes == pytest.approx(2 * logits, rel=0.03)
    assert (run.graph.batch, run.graph.length, run.graph.setup.padded) == (8, 1024, True)
    assert not Path("out").exists()


def test_a_lightning_step_that_calls_its_parts_is_planned_as_one():
    run = mv.run(SCRIPTS / "task.py")
    assert run.fits and run.steps < 9 and "evaluation" in phases_of(run)
    assert list(run.graphs) == ["task"] and run.graph.parameters == 12 * 65 * 64
    plan = mv.search_plan(run.graph, effort="quick")
    planned = mv.run(SCRIPTS / "task.py", plan=plan)
    assert planned.timeline.allocated_bytes < 0.6 * run.timeline.allocated_bytes
    assert not list(Path().rglob("*.ckpt"))


def test_a_failure_shows_the_scripts_own_traceback():
    text = "import torch\ndef main():\n    torch.ones(2).cuda() @ torch.ones(3).cuda()\nmain()\n"
    done = command.run("run", "--gpu", "T4", "--json", written(text), "--gpu", "its own")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"]) == (1, None)
    assert answer["problem"].startswith("It failed at train.py:3: RuntimeError: ")
    assert re.findall(r'File ".*/(.*)", line (\d)', done.stderr) == [("train.py", n) for n in "43"]


def test_it_starts_as_python_would_start_it(capfd):
    text = "import sys\nprint(sys.argv, sys.path, __name__, 'numpy' in sys.modules)\nsys.exit(7)"
    run = mv.run("-m", [written(text).removesuffix(".py"), "a b"])
    own = subprocess.run([sys.executable, "-m", "train", "a b"], capture_output=True, text=True)
    assert capfd.readouterr().out == own.stdout
    assert (run.fits, run.exit_status, run.timeline) == (None, 7, None)
    with pytest.raises(mv.ModelError, match="no step to plan"):
        mv.trace(run)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_rehearsal_leaves_no_process_and_no_file(ending, tmp_path):
    text = "import subprocess\nopen('log', 'w')\nsubprocess.run('echo $$; sleep 99', shell=True)"
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "memviz", "run", "--gpu", "T4", written(text)]
    settings = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, env=settings) as memviz:
        memviz.stdout.readline()
        family = psutil.Process(memviz.pid).children(recursive=True)
        memviz.send_signal(ending)
    for _ in range(100):
        alive = [e for e in psutil.wait_procs(family, 0)[1] if e.status() != psutil.STATUS_ZOMBIE]
        if not (left := alive + list(scratch.iterdir())):
            break
        time.sleep(0.1)
    assert len(family) >= 3 and not left and not Path("log").exists()


def test_a_compiled_script_that_cannot_be_rehearsed_gets_the_eager_figure_and_no_verdict():
    text = """import torch
def graphed(graph, _):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        return graph
torch.compile(torch.nn.Linear(1024, 1024).cuda(), backend=graphed)(torch.ones(1024).cuda())
"""
    run = mv.run(written(text), gpu="T4")
    assert run.fits is None and "eager" in run.problem
    assert run.timeline.allocated_bytes > 4 * MIB


def test_bad_requests_are_refused_before_anything_runs(monkeypatch):
    for error, words, arguments, options in [
        (mv.FileError, "no script", ["absent.py"], {}),
        (mv.UsageError, "as a list", [LOOP, "8 3"], {}),
        (mv.UsageError, "goes with gpu", [LOOP], {"cards": 2}),
        (mv.UsageError, "number of steps", [LOOP], {"steps": 0}),
    ]:
        with pytest.raises(error, match=words):
            mv.run(*arguments, **options)
    monkeypatch.setattr(standin.runpy, "run_path", lambda _: {"__version__": "2.13.0+cpu"})
    with pytest.raises(mv.DeviceError, match=r'2\.13\.0\+cpu is built without CUDA.*device="cpu"'):
        mv.run(LOOP, gpu="T4")


def two_networks(device):
    def network(outputs):
        layers = (nn.Sequential(nn.Linear(64, 64), nn.SiLU()) for _ in range(4))
        return nn.Sequential(*layers, nn.Linear(64, outputs)).to(device)

    maker, critic = network(64), network(1)
    first, second = (torch.optim.Adam(each.parameters()) for each in (maker, critic))

    def step(rows=4096):
        real = torch.randn(rows, 64).to(device)
        made = maker(torch.randn_like(real))
        second.zero_grad()
        (critic(made.detach()).mean() - critic(real).mean()).backward()
        second.step()
        first.zero_grad()
        (-critic(made).mean()).backward()
        first.step()

    return step


def test_record_has_a_graph_for_each_network_and_leaves_no_hook(tmp_path):
    step = two_networks("cpu")
    backward = torch.autograd.backward
    with mv.record() as run:
        for _ in range(3):
            step()
    assert set(run.graphs) == {"maker", "critic"} and run.main == "critic" and run.steps == 6
    predicted = mv.simulate(run.graphs["critic"]).iteration.allocated_bytes
    assert predicted == pytest.approx(run.timeline.allocated_bytes, rel=0.03)
    run.save(path := tmp_path / "run.json.gz")
    assert mv.Run.load(path) == run and mv.trace(f"{path}:critic") == run.graphs["critic"]
    assert torch.autograd.backward is backward and not nn.modules.module._global_forward_hooks
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_model_that_is_dropped_keeps_its_graph_and_gives_up_its_memory():
    def train():
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4, 512)).sum().backward()
        optimizer.step()
        return weakref.ref(model)

    with mv.record() as run:
        first = train()
        train()
        gc.collect()
        assert first() is None
    assert [each.setup.optimizer for each in run.graphs.values()] == ["AdamW"] * 2


@pytest.mark.filterwarnings("ignore")
def test_unusual_calls_go_on_as_they_would_unwatched():
    layer, rows = nn.Linear(4, 4), torch.ones(3, 4)
    jagged = torch.nested.nested_tensor([rows, rows[:2]], layout=torch.jagged)
    with mv.record() as run:
        traced, mapped = torch.jit.trace(layer, rows), torch.func.vmap(layer)(rows)
        layer(rows.to_sparse()).sum().backward()
        layer(jagged).values().sum().backward()
    assert torch.equal(traced(rows), mapped) and run.fits
    assert layer.bias.grad.tolist() == [8] * 4


def test_a_model_that_checks_its_values_still_has_its_graph():
    class Checked(nn.Linear):
        def forward(self, rows):
            rows = super().forward(rows)
            assert (rows.abs() < 1e9).all()
            if not rows.isfinite().all() or (rows == 1e9).any():
                raise ValueError
            return torch.distributions.Normal(rows, 1).rsample()

    model = Checked(8, 8)
    with mv.record() as run:
        model(torch.ones(4, 8)).square().sum().backward()
    assert "loss.pow" in mv.layers(run.graph)["layer"].tolist()


def test_steps_may_come_from_within_backward_and_within_a_profilers_scope():
    text = """import torch
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(30)))
for weight in model.parameters():
    own = torch.optim.SGD([weight])
    weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
with torch.profiler.record_function("all"):
    for _ in range(30):
        with torch.profiler.record_function("step"):
            model(torch.ones(8, 64)).sum().backward()
"""
    run = mv.run(written(text), steps=None, graphs=False)
    assert (run.fits, run.steps, run.exit_status) == (True, 30, 0)


def test_steps_are_counted_after_one_has_failed_and_once_if_they_are_nested():
    class Wrapping(torch.optim.SGD):
        def step(self, closure=None):
            inner.step(closure)

    layer = nn.Linear(4, 4)
    inner, outer = torch.optim.SGD(layer.parameters()), Wrapping(layer.parameters())
    with mv.record() as run:
        with pytest.raises(ZeroDivisionError):
            outer.step(lambda: 1 / 0)
        for _ in range(3):
            layer(torch.ones(4)).sum().backward()
            outer.step()
    assert run.steps == 3


def test_a_batch_that_is_sliced_from_the_data_takes_no_memory():
    def recorded(batch):
        with mv.record() as run:
            model, data = nn.Linear(512, 64), torch.ones(9000, 512)
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(3):
                model(data[:batch]).square().sum().backward()
                optimizer.step()
        return run

    predicted = mv.simulate(recorded(64).graph.at(batch=4000)).iteration.allocated_bytes
    assert predicted == pytest.approx(recorded(4000).timeline.allocated_bytes, rel=0.01)


def test_gradients_that_are_cleared_only_before_backward_are_predicted():
    with mv.record() as run:
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            loss = model(torch.ones(256, 256)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    predicted = mv.simulate(run.graph).iteration.allocated_bytes
    assert predicted == pytest.approx(run.timeline.allocated_bytes, rel=0.03)
    assert "gradients held through the forward pass" in run.graph.assumed


def test_a_tensor_of_any_size_is_recorded_in_its_phase():
    layer = nn.Linear(4, 4)
    with mv.record() as run:
        kept = [torch.empty(size, dtype=torch.uint8) for size in range(4090, 4110)]
        layer(torch.ones(4)).sum().backward()
    assert run.timeline.allocated_bytes >= sum(map(len, kept))
    assert {"forward", "backward"} <= phases_of(run)


def test_a_scope_that_outlasts_a_lap_writes_to_no_freed_memory():
    text = """import torch
from memviz.frameworks.torch import private
private.start_profiler()
for _ in range(100):
    with torch.profiler.record_function("step"):
        private.stop_profiler()
        fresh = [bytearray(size) for size in range(600, 400_000, 4000)]
        private.start_profiler()
    assert not any(each.count(0) < len(each) for each in fresh)
private.stop_profiler()
"""
    alone(written(text))


def test_busy_preparation_is_passed_over_and_what_it_made_is_counted():
    with mv.record() as run:
        deadline, rows = time.monotonic() + 2, []
        while time.monotonic() < deadline:
            torch.ones(1)
        rows.append(torch.ones(4 * MIB, 4))
        nn.Linear(4, 1)(rows[0][:8])
    assert run.timeline.allocated_bytes == pytest.approx(64 * MIB, rel=0.01)


@pytest.mark.any_card
def test_a_long_run_keeps_its_first_steps_and_its_highest(device):
    step = two_networks(device)
    if device == "cuda":
        torch.cuda.empty_cache()

    def recorded(sizes):
        with mv.record() as run:
            for rows in sizes:
                step(rows)
        return run.timeline

    long = recorded([8] * 15 + [8192] + [8] * 25)
    if device == "cuda":
        assert long.allocated_bytes == torch.cuda.max_memory_allocated()
    short = recorded([8, 8192])
    assert long.allocated_bytes == pytest.approx(short.allocated_bytes, rel=0.01)
    assert len(long.steps) < 4 * len(short.steps) and not long.fault()


@pytest.mark.cuda
@pytest.mark.any_card
def test_running_out_of_memory_in_a_recording_is_a_result():
    layer = nn.Linear(8, 1 << 20).cuda()
    with pytest.warns(mv.PredictionWarning, match="has not run"), mv.record() as run:
        layer(torch.ones(1 << 20, 8, device="cuda"))
    assert run.fits is False and "test_torch_scripts.py:" in run.problem
    assert run.graph.batch == 1 << 20


def test_growing_memory_gets_no_verdict_and_a_stop_spoils_no_checkpoint():
    text = """import threading, time, torch
def save():
    with open("last.pt", "w") as file:
        while len(outputs) < 20:
            time.sleep(0.1)
        time.sleep(3)
        file.write("whole")
layer, outputs = torch.nn.Linear(256, 256), []
optimizer = torch.optim.SGD(layer.parameters())
threading.Thread(target=save).start()
try:
    while True:
        outputs.append(layer(torch.ones(1024, 256)).detach())
        optimizer.step()
finally:
    open("model.pt", "w")
"""
    run = mv.run(written(text))
    assert run.fits is None and "growing, by 1.00 MiB a step" in run.problem
    assert not Path("model.pt").exists() and Path("last.pt").read_text() == "whole"
