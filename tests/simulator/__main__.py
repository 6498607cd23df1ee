"""Runs a Python program on simulated GPUs, with host tensors staged to the first.

python -m tests.simulator gfx942 script.py [arguments]
python -m tests.simulator gfx942,gfx1100 -m anymamba selftest --backend hip
"""

import runpy
import sys

from .machine import Machine

if len(sys.argv) < 3 or sys.argv[2:] == ["-m"]:
    sys.exit(__doc__)
cards = sys.argv[1].split(",")
run = runpy.run_module if sys.argv[2] == "-m" else runpy.run_path
del sys.argv[: 3 if sys.argv[2] == "-m" else 2]
with Machine(cards).computing_on(cards[0]):
    run(sys.argv[0], run_name="__main__")
