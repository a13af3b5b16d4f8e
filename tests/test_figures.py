"""Figures and tables as they reach a paper."""

import contextlib
import itertools
import re
import shutil
import subprocess
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
import pygraphviz
import pytest
from graphs import random_graph, renamed
from matplotlib import pyplot

import memviz as mv
from memviz.core.timeline import Use
from memviz.views.folding import fold
from memviz.views.palette import USE_COLOURS

AWKWARD = '=$\\frac{x$ & <b>"50%"_#1'


def is_clipped(png):
    image = pyplot.imread(png)
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]).min() < 1


def planned(graph):
    return mv.simulate(graph, mv.stage_plan(graph, [3, 2, 2, 0]))


PLOTS = {
    "sizes": mv.plot.sizes,
    "timeline": lambda graph: mv.plot.timeline(planned(graph)),
    "before and after": lambda graph: mv.plot.timeline(
        planned(graph), plain=True, pinned=graph.at(batch=8), capacity="T4", steps=(20, 300)
    ),
    "models": lambda graph: mv.plot.strategies(mv.compare([graph, "gluon:vgg16"], "quick")),
    "pool": lambda graph: mv.plot.timeline(planned(graph), view="pool"),
    "curve": lambda graph: mv.plot.curve(planned(graph)),
    "strategies": lambda graph: mv.plot.strategies(mv.compare(graph, "quick")),
    "frontier": lambda graph: mv.plot.frontier(
        mv.frontier(graph, "quick"), mv.compare(graph, "quick")
    ),
    "stage": lambda graph: mv.plot.sweep(mv.sweep.stages(graph, "stage3")),
    "threshold": lambda graph: mv.plot.sweep(mv.sweep.threshold(graph)),
    "batch": lambda graph: mv.plot.sweep(mv.sweep.batch(graph, range(8, 129, 8)), capacity="T4"),
    "heatmap": lambda graph: mv.plot.heatmap(
        mv.sweep.stages(graph, "stage2", "stage3"), capacity="4GiB"
    ),
    "scaling": lambda _: mv.plot.scaling(
        mv.sweep.depth(lambda n: random_graph(0, length=n), [12, 24])
    ),
    "across": lambda graph: mv.plot.across(
        mv.across({n: graph.at(batch=n) for n in (8, 32)}, effort="quick")
    ),
    "measurement": lambda _: mv.plot.measurement(
        mv.Measurement.load(Path(__file__).parent / "samples/measurement-1.json")
    ),
    "diagram": lambda graph: mv.plot.diagram(graph, planned(graph).plan),
}


@pytest.mark.parametrize("name", PLOTS)
def test_a_figure_is_ready_for_a_paper(resnet50, name, tmp_path):
    settings = dict(mpl.rcParams)
    ax = PLOTS[name](resnet50)
    size = tuple(ax.figure.get_size_inches())

    def saved(stem):
        paths = (tmp_path / f"{stem}.{suffix}" for suffix in ("pdf", "svg", "png"))
        return [mv.plot.save(ax, path, width="one").read_bytes() for path in paths]

    first = saved("first")
    mv.plot.save(ax, tmp_path / "wide.png")
    assert saved("second") == first
    pdf = (tmp_path / "first.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
    assert b"/MediaBox [ 0 0 237.6 " in pdf
    assert not is_clipped(tmp_path / "first.png")
    assert not is_clipped(tmp_path / "wide.png")
    assert pd.read_csv(tmp_path / "first.csv").filter(like="bytes").to_numpy().any()
    assert name == "diagram" or "iB)" in "".join(
        each.get_xlabel() + each.get_ylabel() for each in (ax, *ax.child_axes)
    )
    assert (dict(mpl.rcParams), tuple(ax.figure.get_size_inches())) == (settings, size)


def test_the_timeline_reaches_the_peak_however_many_steps_there_are():
    profile = mv.simulate(graph := mv.zoo.graph("resnet-1000"), mv.classics.sublinear(graph))
    ax = mv.plot.timeline(profile, pyplot.subplots()[1])
    assert max(patch.get_data().values.max() for patch in ax.patches) * 2**30 == profile.live_bytes


@pytest.mark.parametrize("name", ["frontier", "strategies"])
def test_plans_that_cannot_be_applied_are_labelled_what_if(resnet50, name):
    for graph in (resnet50, mv.zoo.graph("tensorflow:resnet-50")):
        ax = PLOTS[name](graph)
        assert ("what-if" in ax.get_xlabel() + ax.get_ylabel()) == graph.what_if


def test_the_colours_differ_in_grey():
    greys = {
        use: np.dot(mpl.colors.to_rgb(colour), [0.299, 0.587, 0.114])
        for use, colour in USE_COLOURS.items()
    }
    of_a_step = sorted(grey for use, grey in greys.items() if use < Use.WEIGHT)
    assert np.diff(of_a_step).min() > 0.12
    assert abs(np.diff(list(greys.values()))).min() > 0.12  # neighbours in the stack


def test_a_deep_net_folds_to_a_readable_diagram_and_a_block_opens():
    deep = pygraphviz.AGraph(mv.to_dot(mv.zoo.graph("resnet-1000")))
    assert len(deep) < 15
    assert any("×198" in node.attr["label"] for node in deep)
    assert (
        len(pygraphviz.AGraph(mv.to_dot(mv.zoo.graph("aognet-cifar"), within="stage1_block1_*")))
        == 10 + 10 + 6
    )


@pytest.fixture(scope="module")
def awkward():
    return renamed(random_graph(0, length=4), 1, AWKWARD)


def test_names_stay_text_everywhere(awkward, tmp_path):
    table = mv.layers(awkward)
    assert "&lt;b&gt;" in table._repr_html_()
    assert pd.read_csv(mv.save_table(table, tmp_path / "t.csv"))["layer"][1] == f"'{AWKWARD}"
    assert r"=\$\textbackslash{}frac\{x\$ \& \textless{}b" in mv.to_latex(table)
    drawn = pygraphviz.AGraph(mv.to_dot(awkward)).draw(format="svg", prog="dot").decode()
    assert "=$\\frac{x$ &amp; &lt;b&gt;&quot;50%&quot;_#1" in drawn
    assert "\\frac{x$" in mv.plot.save(mv.plot.diagram(awkward), tmp_path / "d.svg").read_text()


@pytest.mark.parametrize("own_axes", [False, True])
def test_a_title_and_a_low_height_neither_clip_nor_overlap(resnet50, own_axes, tmp_path):
    ax = mv.plot.timeline(planned(resnet50), pyplot.subplots()[1] if own_axes else None)
    title = ax.set_title("A title that is too long to stand on one line of one column")
    before, seen = ax.get_position().bounds, []
    ax.figure.canvas.mpl_connect(
        "draw_event",
        lambda _: seen.append(
            title.get_window_extent().y0 - ax.get_legend().get_window_extent().y1
        ),
    )
    with pytest.warns(mv.LayoutWarning, match="no room in 1 in"):
        assert not is_clipped(mv.plot.save(ax, tmp_path / "low.png", width="one", height=1))
    assert seen[-1] > 0
    assert not own_axes or ax.get_position().bounds == before


@pytest.mark.parametrize("name", ["gluon:vgg16", "vgg-fcn", "gluon:mobilenetv2_1.0", "lstm-64"])
def test_a_diagram_fits_a_page_at_six_points(name, tmp_path):
    ax = mv.plot.diagram(name)
    for width in ("one", "two"):
        with mpl.rc_context({"svg.fonttype": "none"}):
            svg = mv.plot.save(ax, tmp_path / "diagram.svg", width=width).read_text()
        assert float(re.search(r'height="([\d.]+)pt"', svg)[1]) <= 9 * 72
        assert min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", svg))) >= 6


def test_a_diagram_that_cannot_fit_says_which_level_would(resnet50):
    with pytest.warns(mv.LayoutWarning, match="level='block' would fit"):
        mv.plot.diagram(resnet50, level="layer")


def test_a_figure_replaces_its_own_numbers_and_no_other_file(resnet50, tmp_path):
    for suffix in ("pdf", "svg", "png"):
        for batch in (8, 16):
            mv.plot.save(mv.plot.sizes(resnet50.at(batch=batch)), tmp_path / f"{suffix}.{suffix}")
        assert pd.read_csv(tmp_path / f"{suffix}.csv")["bytes"][0] == 16 * 64 * 112 * 112 * 4
    edited = tmp_path / "pdf.csv"
    edited.write_text(mine := edited.read_text().replace("stem", "my name"))
    with pytest.warns(mv.LayoutWarning, match=r"pdf-numbers\.csv"):
        mv.plot.save(mv.plot.sizes(resnet50), tmp_path / "pdf.pdf")
    mv.plot.save(mv.plot.sizes(resnet50.at(batch=8)), tmp_path / "pdf.pdf")
    assert edited.read_text() == mine and "my name" in mine
    assert len(list(tmp_path.glob("*.csv"))) == 4


def test_legends_name_what_is_drawn(resnet50):
    ax = mv.plot.curve([planned(resnet50), "vgg-fcn"])
    assert len(ax.lines) == 4
    for line in ax.lines:
        assert mv.format_size(max(line.get_ydata()) * 2**30) in line.get_label()
    table = mv.sweep.stages(resnet50, "stage1", "stage2")
    for capacity, words in (("1GiB", "no cell fits"), ("9GiB", "every cell fits")):
        assert words in mv.plot.heatmap(table, capacity=capacity).get_legend().texts[0].get_text()


def test_any_result_serves_for_a_table_or_is_refused_in_our_words(tmp_path):
    graph = random_graph(0)
    results = [graph, mv.simulate(graph), mv.fit(graph, "1MiB", effort="quick"), mv.layers(graph)]
    calls = [*(getattr(mv.plot, n) for n in mv.plot.__all__ if n != "save"), mv.layers, mv.to_dot]
    for number, result in enumerate(results):
        assert mv.save_table(result, tmp_path / f"{number}.tex").read_text().count(r"\\") > 2
    for call, given in itertools.product(calls, [*results, 3]):
        with contextlib.suppress(mv.UsageError):
            assert call(given) is not None
        pyplot.close("all")


def test_latex_has_words_for_headings_and_one_unit_a_column(resnet50):
    lines = mv.to_latex(mv.layers(resnet50, by="stage")).splitlines()
    assert lines[2:4] == [
        r"Stage & Layers & Size & Kept & Parameters & FLOPs \\",
        r" &  & (GiB) & (GiB) & (M) & (G) \\",
    ]
    assert lines[7] == r"stage3 & 63 & 0.92 & 0.92 & 7.11 & 94.10 \\"
    with pytest.warns(mv.LayoutWarning, match="leaves out .*dtype"):
        assert "% To fit 3.3 in" in mv.to_latex(mv.layers(resnet50), width="one")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
@pytest.mark.filterwarnings("ignore::memviz.LayoutWarning")
def test_latex_compiles_within_its_width(awkward, resnet50, tmp_path):
    long = mv.layers(renamed(resnet50, 0, "W" * 90)).head(3)
    tables = [mv.layers(awkward), mv.compare(resnet50, "quick"), long, mv.gpus()[:30], resnet50]
    boxes = (
        rf"\setbox0\hbox{{{mv.to_latex(each, width='one')}}}\typeout{{WIDTH \the\wd0}}\box0"
        for each in tables
    )
    source = r"\documentclass[12pt]{article}\usepackage{booktabs}\begin{document}"
    source += "\n".join([mv.to_latex(tables[0]), *boxes, r"\end{document}"])
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    widths = list(map(float, re.findall(r"WIDTH ([\d.]+)pt", log)))
    assert len(widths) == len(tables)
    assert max(widths) <= 3.3 * 72.27


def test_a_wrong_format_or_width_is_refused(resnet50, tmp_path):
    ax = mv.plot.sizes(resnet50)
    for name, width in (("figure.docx", "one"), ("figure.pdf", "three"), ("figure.pdf", -1)):
        with pytest.raises(mv.UsageError):
            mv.plot.save(ax, tmp_path / name, width=width)
    assert list(tmp_path.iterdir()) == []


def test_the_frontiers_ticks_are_not_rounded_to_whole_percents():
    ax = mv.plot.frontier(mv.frontier(mv.zoo.graph("resnet-50"), "quick", progress=False))
    assert ax.xaxis.get_major_formatter().format_ticks([0, 0.025, 0.1]) == ["0", "2.5", "10"]


def extents_when_saved(ax, path, texts):
    seen = []
    ax.figure.canvas.mpl_connect(
        "draw_event", lambda _: seen.append([e.get_window_extent().frozen() for e in texts()])
    )
    mv.plot.save(ax, path, width="one")
    return seen[-1]


def test_one_column_has_room_for_a_timeline_with_a_card_and_a_pin(tmp_path):
    graph = mv.zoo.graph("torch:gpt2")
    pinned = graph.at(batch=2, length=512, sharding="fsdp", cards=8)
    ax = mv.plot.timeline(
        mv.simulate(graph, mv.module_plan(graph)), plain=True, pinned=pinned, capacity="T4"
    )
    axes, legend = extents_when_saved(ax, tmp_path / "t.png", lambda: [ax.patch, ax.get_legend()])
    assert axes.height >= 1.3 * 300
    assert legend.x1 <= 3.3 * 300
    assert legend.height < axes.height
    assert not is_clipped(tmp_path / "t.png")


def test_a_heat_maps_labels_do_not_overlap(tmp_path):
    grid = mv.sweep.length("torch:llama-3-8b-lora", [4096 << n for n in range(8)], batches=[1, 2])
    for table in (grid, grid[[*grid.columns[1::-1], *grid.columns[2:]]]):
        ax = mv.plot.heatmap(table)
        labels = extents_when_saved(ax, tmp_path / "h.png", ax.get_xticklabels)
        assert len(labels) > 1
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(labels))


@pytest.mark.parametrize(
    "name", ["torch:gpt2", "gluon:densenet121", "lstm-64", "tensorflow:resnet-50"]
)
def test_no_two_boxes_of_a_diagram_have_one_label(name):
    for level in ("block", "stage"):
        labels = [e.label for e in fold(mv.simulate(mv.zoo.graph(name)), level, ()).boxes]
        assert len(set(labels)) == len(labels)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="LaTeX is not installed")
@pytest.mark.parametrize("width", [None, "one"])
def test_a_long_table_in_any_alphabet_keeps_its_rows_on_the_pages(width, tmp_path):
    names = [f"{word}{n}x" for n in range(30) for word in ("größe", "λ", "编码器", "ą🙂\x07")]
    with pytest.warns(mv.LayoutWarning) as said:
        for _ in range(2):  # the second replaces the first
            mv.save_table(mv.Table({"layer": names}), tmp_path / "t.tex", width=width)
    assert {"rows pass a page" in str(each.message) for each in said} == {True, False}
    source = r"\documentclass[12pt]{article}\usepackage{booktabs}\begin{document}\input{t}"
    (tmp_path / "paper.tex").write_text(source + r"\end{document}")
    command = "pdflatex -halt-on-error paper && pdftotext paper.pdf -"
    output = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert "Overfull \\vbox" not in output
    assert len(re.findall(r"\d+x$", output, re.M)) == len(names)


def test_latex_has_only_ascii_whatever_the_names():
    with pytest.warns(mv.LayoutWarning, match="lacks letters of 编码器"):
        source = mv.to_latex(mv.Table({"layer": ["größe", "λ", "编码器"]}))
    assert source.isascii()
    assert all(each in source for each in (r"gr\"{o}\ss{}e", r"$\lambda$", "BianMaQi"))
