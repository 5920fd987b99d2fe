"""Decides what this pytest process does: run the tests on one chip, or start a process per chip."""

import argparse
import importlib
import os
import sys
from types import ModuleType

import pytest

from npu_sim_tools import activation
from npu_sim_tools.chips import Choice, parse_chips
from npu_sim_tools.pytest_plugin import chip
from npu_sim_tools.pytest_plugin.check import FailOnFindings
from npu_sim_tools.pytest_plugin.child import Assignment, Child
from npu_sim_tools.pytest_plugin.parent import Parent


def _expose(choice: Choice | None) -> None:
    if choice:
        os.environ["NPU_SIM_SOC"] = choice.typed
    activation.activate_in(os.environ)
    activation.expose_torch_npu()


def _simulator() -> ModuleType:
    return importlib.import_module("torch_npu_sim")


def register_plugins(config: pytest.Config, options: argparse.Namespace) -> None:
    try:
        choices = parse_chips(options.npu_soc, "--npu-soc")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    register = config.pluginmanager.register

    if options.npu_assignment:
        assignment = Assignment.parse(options.npu_assignment)
        register(Child(assignment, choices), "npu-sim-child")
        choices = [choices[assignment.chip_index]]
    if len(choices) > 1:
        register(Parent(config, choices), "npu-sim-chips")
        # A conftest loads here too. If it can on any of the chips, it can on the ablest.
        _expose(max(choices, key=lambda c: (c.chip.family.bf16, c.chip.family.fp8, c.chip.name)))
        if "torch" in sys.modules or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
            _simulator()  # Otherwise `import torch` loads it, if anything here needs that.
        return

    choice = choices[0] if choices else None
    _expose(choice)
    simulator = _simulator()
    register(chip, "npu-sim-fixture")
    register(chip.OneChip(simulator, choice), "npu-sim-chips")
    if options.npu_check or options.npu_stop_at_refusal:
        register(FailOnFindings(simulator, options.npu_stop_at_refusal), "npu-sim-check")
