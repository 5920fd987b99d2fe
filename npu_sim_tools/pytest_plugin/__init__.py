"""`pytest --npu-soc A,B` and `pytest --npu-check`. Without them, this changes nothing."""

import argparse

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu-sim", "simulated Ascend NPU")
    group.addoption(
        "--npu-soc",
        action="append",
        default=[],
        metavar="CHIPS",
        help="run each test on each of these simulated chips, such as Ascend910A,Ascend950",
    )
    group.addoption(
        "--npu-check",
        action="store_true",
        help="fail a test that has findings, such as an overflow or a refused op",
    )
    group.addoption(
        "--npu-stop-at-refusal",
        action="store_true",
        help="like --npu-check, but a refused op raises the chip's error instead of running",
    )
    # An option and not a variable, so that xdist's workers get it and a test's own pytest does not.
    group.addoption("--npu-assignment", help=argparse.SUPPRESS)


def _activate(config: pytest.Config, options: argparse.Namespace) -> None:
    names = ("npu_soc", "npu_check", "npu_stop_at_refusal")
    wanted = any(getattr(options, name, None) for name in names)
    if wanted and not config.pluginmanager.has_plugin("npu-sim-chips"):
        from npu_sim_tools.pytest_plugin.roles import register_plugins

        register_plugins(config, options)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # A conftest may import torch, or a library that looks for torch_npu just once.
    _activate(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "npu_soc(*chips): under --npu-soc, run only on these chips or families"
    )
    _activate(config, config.option)
