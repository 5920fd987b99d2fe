import gc
import os

import hypothesis
import pytest

# The suite's own settings win over the shell's. Tests of other settings start fresh processes.
for name in list(os.environ):
    if name.startswith(("NPU_SIM_", "INF_NAN_MODE_", "ASCEND_")):
        del os.environ[name]
os.environ["NPU_SIM_DEVICES"] = "2"

import torch  # noqa: E402

import torch_npu_sim  # noqa: E402

torch.npu.init()
del os.environ["NPU_SIM_DEVICES"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all of torch and its OpInfo database.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is left at exit as a leak.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def switches():
    """Puts torch_npu's switches back after the test."""
    options = torch_npu_sim._C.options()
    before = {name: getattr(options, name) for name in dir(options) if not name.startswith("_")}
    yield
    for name, value in before.items():
        setattr(options, name, value)


@pytest.fixture
def exact_products(switches):
    """For comparing fp32 matmul and convolution with the CPU's."""
    torch.npu.conv.allow_hf32 = False
    torch.npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})


@pytest.fixture
def lenient(exact_products):
    """The default chip without its refusals or HF32, for sweeps over dtypes."""
    with torch_npu_sim.use_chip("Ascend950", strict=False):
        yield


@pytest.fixture
def on_910a():
    with torch_npu_sim.use_chip("Ascend910A"):
        yield


@pytest.fixture(params=["Ascend950", "Ascend910A"])
def either_mode(request):
    with torch_npu_sim.use_chip(request.param):
        yield


@pytest.fixture
def on_a2():
    with torch_npu_sim.use_chip("Ascend910B3"):
        yield
