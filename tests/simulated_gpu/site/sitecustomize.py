"""With this folder on PYTHONPATH, every Python process, spawned ranks too, finds $SIMULATED_GPUS devices."""

import os
import sys

if "resource_tracker" not in sys.orig_argv[-1]:  # multiprocessing's helper needs no torch
    import ctypes

    shim = ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])  # before torch looks for CUDA, which it does only once

    from tests.simulated_gpu.cuda import install

    install(shim, int(os.environ["SIMULATED_GPUS"]))
