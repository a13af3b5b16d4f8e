"""Figures. Each takes its data first, draws on `ax` or a new figure, and returns the Axes."""

from memviz.views.plot.diagram import diagram
from memviz.views.plot.export import save
from memviz.views.plot.memory import curve, sizes, timeline
from memviz.views.plot.overlay import overlay
from memviz.views.plot.sweeps import across, heatmap, scaling, sweep
from memviz.views.plot.tradeoffs import comparison, frontier, measurement, strategies

__all__ = [
    "across",
    "comparison",
    "curve",
    "diagram",
    "frontier",
    "heatmap",
    "measurement",
    "overlay",
    "save",
    "scaling",
    "sizes",
    "strategies",
    "sweep",
    "timeline",
]
