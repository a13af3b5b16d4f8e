"""Rebuild the traced graphs in `data/`: `python -m memviz.zoo`."""

from memviz import zoo
from memviz.core.progress import progress_bar
from memviz.frameworks.dispatch import trace_all

if __name__ == "__main__":
    with progress_bar("Tracing the zoo", len(zoo.names()), "network") as bar:
        for graph in trace_all([zoo.workload(name) for name in zoo.names()]):
            graph.save(zoo.graph_path(graph.name))
            bar.update()
