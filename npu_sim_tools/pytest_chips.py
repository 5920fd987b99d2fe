"""The part of the pytest plugin that runs once the simulator has been asked for."""

import argparse
import importlib
import os
from collections.abc import Generator

import pytest

from npu_sim_tools import _native, activation
from npu_sim_tools.chips import Choice, parse_chips

_FIXTURE = "npu_soc"
_CHOICE = pytest.StashKey[Choice]()


def _allows(marker: pytest.Mark, chip: _native.Chip) -> bool:
    families = {each.family.name for each in _native.all_chips()}
    for name in map(str, marker.args):
        if name.strip().upper() in families:
            if name.strip().upper() == chip.family.name:
                return True
        elif any(choice.chip.name == chip.name for choice in parse_chips([name], "npu_soc marker")):
            return True
    return False


class SimulatedChips:
    def __init__(self, options: argparse.Namespace) -> None:
        try:
            self._choices = parse_chips(options.npu_soc, "--npu-soc")
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        self._checks = options.npu_check
        if self._choices:
            os.environ["NPU_SIM_SOC"] = self._choices[0].typed
        activation.activate_in(os.environ)
        activation.expose_torch_npu()
        self._simulator = importlib.import_module("torch_npu_sim")

    def pytest_report_header(self) -> str:
        names = ", ".join(choice.chip.name for choice in self._choices)
        return f"npu-sim: {names or 'the default chip'}"

    @pytest.fixture(name=_FIXTURE)
    def chip_name(self) -> str:
        """The name of the chip that the test is running on."""
        return str(importlib.import_module("torch.npu").get_device_name())

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if self._choices:
            if _FIXTURE not in metafunc.fixturenames:
                metafunc.fixturenames.append(_FIXTURE)
            metafunc.parametrize(_FIXTURE, [choice.chip.name for choice in self._choices])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._choices:
            items[:] = [each for item in items for each in self._per_chip(item)]

    def _per_chip(self, item: pytest.Item) -> list[pytest.Item]:
        name = item.callspec.params.get(_FIXTURE) if hasattr(item, "callspec") else None
        if name is not None or not isinstance(item, pytest.Function):
            item.stash[_CHOICE] = next(c for c in self._choices if name in (None, c.chip.name))
            return [item]
        # pytest cannot parametrize the methods of a unittest.TestCase.
        copies: list[pytest.Item] = []
        for choice in self._choices:
            name = f"{item.name}[{choice.chip.name}]"
            copy = type(item).from_parent(item.parent, name=name, callobj=item.obj)
            copy.name = copy.originalname = item.name  # The id keeps the chip.
            copy.obj = getattr(copy.instance, item.name)
            copy.extra_keyword_matches.add(choice.chip.name)
            copy.stash[_CHOICE] = choice
            copies.append(copy)
        return copies

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if _CHOICE not in item.stash:
            return (yield)
        typed = item.stash[_CHOICE].typed
        # The variable is for processes that the test starts.
        with self._simulator.use_chip(typed), pytest.MonkeyPatch.context() as patch:
            patch.setenv("NPU_SIM_SOC", typed)
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        choice = item.stash.get(_CHOICE, None)
        for marker in item.iter_markers("npu_soc"):
            if choice and not _allows(marker, choice.chip):
                pytest.skip(f"only for {', '.join(map(str, marker.args))}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        if not self._checks:
            return (yield)
        with self._simulator.trace() as trace:
            result = yield
        if trace.findings:
            lines = [f"{finding}\n  {finding.remedy}" for finding in trace.findings]
            pytest.fail("\n".join(["npu-sim findings:", *lines]), pytrace=False)
        return result
