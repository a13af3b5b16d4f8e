"""`python -m memviz.frameworks.standin CARD COMMAND...` runs a command on that card's stand-in."""

import os
import subprocess
import sys

from memviz.frameworks.standin import environment
from memviz.support.cards import card_named
from memviz.support.errors import MemvizError

if len(sys.argv) < 3:
    sys.exit(__doc__)
try:
    settings = environment(card_named(sys.argv[1]))
except MemvizError as error:
    sys.exit(f"memviz: {error}")
sys.exit(subprocess.call(sys.argv[2:], env=os.environ | settings))
