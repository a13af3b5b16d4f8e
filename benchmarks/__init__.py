"""Speed and quality, each against a baseline in the same run. `make benchmarks` runs them all."""

import os

os.environ.setdefault("MXNET_SUBGRAPH_BACKEND", "NONE")
