import contextlib
import gc
import os

import pytest

# The tests run in two processes already; more threads would only compete.
os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    gc.freeze()  # or each full collection traverses the objects of all the imported libraries


@pytest.fixture
def small_mnist(tmp_path, monkeypatch):
    from support import write_idx_dataset

    write_idx_dataset(tmp_path / "data")
    monkeypatch.setenv("WFL_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data"


@pytest.fixture(params=["simulated", "cuda"])
def use_gpu(request):
    """A context in which `device="cuda"` is valid: on a simulated GPU, and on a real one."""
    import torch

    from simulated_gpu import simulate_gpu

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return simulate_gpu if request.param == "simulated" else contextlib.nullcontext
