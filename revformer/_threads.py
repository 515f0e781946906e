"""In our own commands, let idle OpenMP threads sleep soon. This must run before torch is imported.

By default they spin for milliseconds. On a busy machine, that uses up the share of the processor
that they need for the next operation. No result depends on it.
"""

import os
import sys
from itertools import pairwise

_IS_OUR_COMMAND = any(
    flag == "-m" and module.partition(".")[0] == "revformer"
    for flag, module in pairwise(sys.orig_argv)
)
if _IS_OUR_COMMAND and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
