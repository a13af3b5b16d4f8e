"""Gluon's measured peak in each mode, against the executor's predicted pool."""

import sys

import memviz as mv
from benchmarks.common import heading, row
from tools.gluon_memory import MODES, training_peaks

heading("Model, batch 8", "Predicted pool", *MODES)
for name in sys.argv[1:] or ("densenet121",):
    pool = mv.simulate(mv.zoo.graph(f"gluon:{name}", batch=8)).peak_bytes
    peaks = training_peaks(name, [(8, 3, 224, 224)] * 2)
    row(name, pool >> 20, *(f"{peak >> 20:,} ({peak / pool:.2f}×)" for peak in peaks.values()))
