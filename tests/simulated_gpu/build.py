"""Compiles `device.cpp`, once for each source and torch, into the user's cache folder."""

import hashlib
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(find_spec("torch").origin).parent


def obstacle():
    """Why the device cannot be simulated here, or None."""
    if any(TORCH.glob("lib/libtorch_cuda*")) or any(TORCH.glob("lib/libtorch_hip*")):
        return "the simulated GPU needs a CPU-only torch"
    return None if shutil.which("g++") else "the simulated GPU needs g++"


def library():
    key = hashlib.sha256(SOURCE.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankwise-simulated-gpu")
    built = cache / f"{key}.so"
    if not built.exists():
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{TORCH / 'include'}"]
        linking = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{TORCH / 'lib'}"]
        subprocess.run(["g++", *compiling, SOURCE, "-o", partial, *linking], check=True)
        partial.replace(built)
    return built


def environment(gpus):
    """For a process that is to find so many devices."""
    root = SOURCE.parents[2]
    paths = [SOURCE.with_name("site"), root / "src", root]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "SIMULATED_GPUS": str(gpus),
        "SIMULATED_GPU_LIBRARY": str(library()),
    }
