"""Runs a module with the test device as its GPU:  python -m tests.emulator MODULE [ARGUMENT ...]"""

import os
import runpy
import sys

from .device import emulated_gpu

sys.argv = sys.argv[1:]
# REGDEEP_EMULATOR names a build to use as it is.
with emulated_gpu(library=os.environ.get("REGDEEP_EMULATOR")):
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
