"""Settings, each read by a fresh process or by the parsers themselves."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu_sim
from npu_sim_tools import _native
from support import npu_sim, run_code

# One process imports torch, and each case runs in a fork of it that has not touched the device.
MODE_TABLE = """
import itertools, os, sys, warnings

def answer(soc, enable, disable):
    os.environ["NPU_SIM_SOC"] = soc
    for name, value in (("INF_NAN_MODE_ENABLE", enable), ("INF_NAN_MODE_FORCE_DISABLE", disable)):
        if value is not None:
            os.environ[name] = value
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            mode = torch.utils.is_support_inf_nan()
        except RuntimeError as error:
            return str(error).splitlines()[0]
        with torch.npu.stream(torch.npu.Stream()):
            value = torch.tensor(12.0).half().npu().exp().item()
    assert torch.npu.utils.is_support_inf_nan() == mode
    return mode, value, len(caught)

for case, expected in CASES:
    if os.fork() == 0:
        got = answer(*case)
        assert got == expected, (case, got)
        os._exit(0)
    assert os.wait()[1] == 0
"""

IEEE, SATURATED = (True, float("inf"), 0), (False, 65504.0, 0)
ERROR = (
    "INF_NAN_MODE_ENABLE shouldn't be set to 0 on the current device. If you want to disable "
    "inf-nan mode, please export INF_NAN_MODE_FORCE_DISABLE=1"
)


def test_mode_table():
    """Includes Ascend/pytorch merge request 35335: the 950 ignores both variables."""
    columns = [(None, None), ("1", "0"), ("1", "1"), ("0", "0"), ("0", "1")]
    rows = {
        ("Ascend910A", "104", "Ascend310P3", "Ascend310B1"): [SATURATED] * 5,
        ("Ascend910B1", "A3"): [IEEE, IEEE, SATURATED, ERROR, SATURATED],
        ("Ascend950", "Ascend950DT_9582", "Ascend950PR_9999"): [IEEE] * 5,
    }
    cases = [
        ((soc, *column), expected)
        for socs, row in rows.items()
        for soc in socs
        for column, expected in zip(columns, row, strict=True)
    ]
    cases += [
        (("A5", "abc", "true"), IEEE),
        (("910A", "abc", "true"), SATURATED),
        (("A2", "true", None), ERROR),
        (("A2", "", None), ERROR),
        (("A2", "-1", None), (True, float("inf"), 1)),
        (("A2", None, "1x"), (False, 65504.0, 1)),
        (("A2", None, "true"), (True, float("inf"), 1)),
    ]
    run_code(f"inf = float('inf')\nCASES = {cases}\n" + MODE_TABLE)


def test_settings_are_read_once_at_first_use():
    run_code(
        """
        import os
        torch.manual_seed(7)
        assert torch.npu.is_available() and not torch.npu.is_initialized()
        os.environ.update(NPU_SIM_SOC=" a2\\r", NPU_SIM_DEVICES="3 ", NPU_SIM_MEMORY="1.5 gb")
        os.environ["NPU_SIM_STRICT"] = "Off"
        assert torch.ones(1, device="npu:2").double().dtype == torch.float64
        assert torch.npu.default_generators[2].initial_seed() == 7
        os.environ.update(NPU_SIM_SOC="910A", NPU_SIM_DEVICES="1")
        assert (torch.npu.get_device_name(), torch.npu.device_count()) == ("Ascend910B3", 3)
        assert torch.npu.mem_get_info()[1] == 3 * 2**29
        """
    )


def test_bad_settings_name_their_cause_and_can_be_corrected():
    run_code(
        """
        import os, pytest
        for name, value, choices in [
            ("NPU_SIM_SOC", "H100", "Ascend910A.*A2"),
            ("NPU_SIM_SOC", "910b", "A2.*104"),
            ("NPU_SIM_DEVICES", "65", "1 to 64"),
            ("NPU_SIM_MEMORY", "lots", "2GiB"),
            ("NPU_SIM_STRICT", "maybe", "0 or 1"),
        ]:
            os.environ[name] = value
            with pytest.raises(RuntimeError, match=f"{name}='{value}'.*{choices}"):
                torch.ones(1, device="npu")
            os.environ[name] = ""
        assert torch.npu.get_device_name() == "Ascend950"
        """
    )


@pytest.mark.parametrize(
    ("visible", "installed", "count"), [("1", "", 1), ("2,3,7", "", 3), ("1,2", "2", 1)]
)
def test_cards_that_a_program_names_exist(visible, installed, count):
    run_code(
        f"""
        import os
        os.environ.update(ASCEND_RT_VISIBLE_DEVICES="{visible}", NPU_SIM_DEVICES="{installed}")
        assert torch.npu.device_count() == {count}
        assert torch.ones(1, device="npu:{count - 1}").item() == 1
        """
    )


def test_no_visible_card():
    """huggingface/accelerate#3754."""
    run_code(
        """
        import pytest
        assert torch.npu.is_available() is False and torch.npu.device_count() == 0
        torch.manual_seed(0)
        torch.ones(1, requires_grad=True).backward()
        with pytest.raises(RuntimeError, match="No card is visible.*ASCEND_RT_VISIBLE_DEVICES"):
            torch.ones(1).npu()
        """,
        env={"ASCEND_RT_VISIBLE_DEVICES": ""},
    )


def test_use_chip_nests_and_restores():
    with torch_npu_sim.use_chip("a3", saturate=True, strict=False):
        assert (torch.npu.get_soc_version(), torch.utils.is_support_inf_nan()) == (253, False)
        with pytest.raises(KeyError), torch_npu_sim.use_chip(102):  # noqa: PT012
            assert not torch.npu.is_bf16_supported()
            torch.ones(1, device="npu").bfloat16()  # Still not strict.
            raise KeyError
        assert torch.npu.get_device_name() == "Ascend910_9382"
    assert torch.utils.is_support_inf_nan()


@pytest.mark.parametrize(
    ("name", "saturate", "message"),
    [("950", True, "no saturation"), ("910A", False, "no INF_NAN"), ("TPU", None, "Unsupported")],
)
def test_use_chip_rejects(name, saturate, message):
    with pytest.raises(ValueError, match=message), torch_npu_sim.use_chip(name, saturate):
        pass


def test_device_properties():
    with torch_npu_sim.use_chip("A3"):
        properties = torch.npu.get_device_properties("npu:1")
        assert properties.uuid != torch.npu.get_device_properties(0).uuid
    assert repr(properties).startswith(
        "_NPUDeviceProperties(name='Ascend910_9382', total_memory=62740MB, cube_core_num=24, "
        "vector_core_num=48, uuid="
    )
    assert (properties.multi_processor_count, properties.major) == (48, None)
    with pytest.raises(AssertionError, match="Invalid device id 2"):
        torch.npu.get_device_name(2)


def test_chips_command():
    rows = {line.split()[1]: line for line in npu_sim("chips").stdout.splitlines() if "|" in line}
    assert "32*" in rows["Ascend910A"]
    assert "saturation" not in rows["Ascend950"]


PIECES = ["ascend", "910", "950", "b", "A", "3", "_", "-", " ", "\r", ".", "GiB", "e", "é", "\0"]


@given(st.binary(max_size=20) | st.lists(st.sampled_from(PIECES)).map("".join).map(os.fsencode))
def test_parsers_accept_or_name_the_setting(text):
    for parse, is_valid in [
        (_native.find_chip, lambda chip: chip.name.startswith("Ascend")),
        (_native.parse_card_count, lambda count: count == int(text)),
        (_native.parse_memory, lambda size: 2**10 <= size <= 2**50),
    ]:
        message = "SETTING='"
        try:
            assert is_valid(parse(text, "SETTING"))
        except ValueError as error:
            message = str(error)
        assert "SETTING='" in message
