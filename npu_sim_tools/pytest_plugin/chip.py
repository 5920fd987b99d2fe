"""Runs this process's tests on one chip, with its name in their ids."""

import importlib
from collections.abc import Generator
from types import ModuleType
from typing import Any

import pytest

from npu_sim_tools import _native
from npu_sim_tools.chips import Choice, parse_chips

_PARAMETER = "_npu_soc"
_OWN_NAME = pytest.StashKey[str]()


def _allows(marker: pytest.Mark, chip: _native.Chip) -> bool:
    families = {each.family.name for each in _native.all_chips()}
    for name in map(str, marker.args):
        if name.strip().upper() in families:
            if name.strip().upper() == chip.family.name:
                return True
        elif any(choice.chip.name == chip.name for choice in parse_chips([name], "npu_soc marker")):
            return True
    return False


def _add_to_id(item: Any, chip: str) -> None:
    """For what pytest cannot parametrize: doctests, and the methods of a unittest.TestCase."""
    if _OWN_NAME in item.stash:  # The session reports again what its arguments name.
        return
    nodeid = f"{item.nodeid}[{chip}]"
    if hasattr(item, "_id"):  # Since pytest 9.2.
        item._id = item._id.parse(nodeid)
    else:
        item._nodeid = nodeid
    item.extra_keyword_matches.add(chip)
    # An id on the command line is matched against the name, but the test is then run by its own.
    item.stash[_OWN_NAME], item.name = item.name, f"{item.name}[{chip}]"


@pytest.fixture(scope="session")
def npu_soc() -> str:
    """The name of the chip that the test is running on."""
    return str(importlib.import_module("torch.npu").get_device_name())


class OneChip:
    def __init__(self, simulator: ModuleType, choice: Choice | None) -> None:
        self._simulator = simulator
        self._choice = choice

    def pytest_report_header(self) -> str:
        return f"npu-sim: {self._choice.chip.name if self._choice else 'the default chip'}"

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if self._choice:
            metafunc.fixturenames.append(_PARAMETER)
            metafunc.parametrize(_PARAMETER, [self._choice.chip.name])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        for node in report.result:
            parameters = node.callspec.params if hasattr(node, "callspec") else ()
            if self._choice and isinstance(node, pytest.Item) and _PARAMETER not in parameters:
                _add_to_id(node, self._choice.chip.name)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if _OWN_NAME in item.stash:
            _ = item.location  # Cached, so that a failure's heading keeps the chip.
            item.name = item.stash[_OWN_NAME]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        if not self._choice:
            return (yield)
        # The block clears the overflow flag. The variable is for processes that the test starts.
        with self._simulator.use_chip(self._choice.typed), pytest.MonkeyPatch.context() as patch:
            patch.setenv("NPU_SIM_SOC", self._choice.typed)
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        for marker in item.iter_markers("npu_soc"):
            if self._choice and not _allows(marker, self._choice.chip):
                pytest.skip(f"only for {', '.join(map(str, marker.args))}")
