"""Python runs this before a script that memviz has started, and before that script's children."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

_HERE = Path(__file__).parent
sys.path[:] = [each for each in sys.path if Path(each) != _HERE]
_ours = sys.modules.pop(__name__)
with suppress(ImportError):
    import_module(__name__)  # the one that this file hides
sys.modules.setdefault(__name__, _ours)

if os.environ.get("MEMVIZ_RUN_PREFIX") == sys.prefix:  # another Python lacks our libraries
    if find_spec("memviz") is None:
        sys.path.append(str(_HERE.parents[3]))
    import_module("memviz.frameworks.script.start").begin(Path(os.environ["MEMVIZ_RUN"]))
