import gc
import math
import multiprocessing
import os

import pytest


def pytest_configure():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks torch and transformers again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        layout = item.callspec.params.get("layout", {}) if hasattr(item, "callspec") else {}
        if os.getenv("SIMULATED_GPUS") == "1" and math.prod(layout.values()) > 2:
            pytest.skip("these ranks share a device in the run on two devices too")


@pytest.fixture(scope="session")
def ranks(request):
    from tests.pool import Ranks

    # The fork server imports the test modules once, so a new rank costs a fork. It finds them by PYTHONPATH alone.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(request.config.rootpath)]))
    modules = {item.module.__name__ for item in request.session.items}
    multiprocessing.set_forkserver_preload(["tests.pool", "tests.preload", *sorted(modules)])
    pool = Ranks()
    yield pool
    pool.close()
