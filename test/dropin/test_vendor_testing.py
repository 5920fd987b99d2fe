"""torch_npu.testing, used as the vendor's tests use it."""

# ruff: noqa: PT009

import unittest

import numpy as np
import pytest
import torch
import torch_npu
from torch_npu.testing import common_utils, decorator, testcase
from torch_npu.testing.common_distributed import skipIfUnsupportMultiNPU

from support import INF, NAN, assert_same, npu
from torch_npu_sim import use_chip

case = testcase.TestCase()


def ones_with_outliers(count, dtype):
    return torch.cat([torch.ones(2500 - count), torch.full([count], 2)]).to(dtype)


def test_the_tolerance_is_also_a_share_of_the_elements():
    ones = torch.ones(2500)
    case.assertRtolEqual(ones.half().npu(), ones_with_outliers(2, torch.half))
    case.assertRtolEqual([(ones * 1e4).numpy(), 1], [(ones * 1e4 + 0.5).numpy(), 1])
    case.assertRtolEqual(npu([1, NAN]), torch.tensor([1, NAN]), auto_trans_dtype=True)
    for count, dtype in [(3, torch.half), (1, torch.float), (1, torch.bfloat16), (1, torch.int8)]:
        with pytest.raises(AssertionError, match=f"{count} of 2500 elements"):
            case.assertRtolEqual(ones.to(dtype), ones_with_outliers(count, dtype))
    for other, phrase in [(ones[1:], "shape"), (ones.half(), "dtype"), (ones * NAN, "NaN")]:
        with pytest.raises(AssertionError, match=phrase):
            case.assertRtolEqual(ones, other)


def test_equality_has_an_absolute_tolerance():
    case.assertEqual({"a": [npu([1, NAN]), 2]}, {"a": (torch.tensor([1.0001, NAN]), 2.000001)})
    case.assertEqual(npu(3), 3.5, 0.5)
    case.assertEqual(np.eye(2), np.eye(2))
    case.assertEqual(npu([INF]), npu([INF]), allow_inf=True)
    for x, y in [(npu([1]), npu([1.01])), (npu([1]), npu([1, 1])), ([1], [1, 2]), ("a", "b")]:
        case.assertNotEqual(x, y)
        with pytest.raises(AssertionError, match="my note"):
            case.assertEqual(x, y, "my note")
    with pytest.raises(AssertionError, match="allow_inf"):
        case.assertEqual(npu([INF]), npu([INF]))
    with pytest.raises(AssertionError, match="equals"):
        case.assertNotEqual(npu([1]), npu([1]))


@pytest.mark.parametrize(
    ("chip", "series"), [("A2", "Ascend910B"), ("A3", "Ascend910_93"), ("950", "Ascend950")]
)
def test_skips(chip, series):
    conditions = {
        common_utils.SupportedDevices([series]): common_utils.SupportedDevices(["Ascend910A"]),
        common_utils.SkipIfNotGteCANNVersion("8.1.RC1"): common_utils.SkipIfNotGteCANNVersion("99"),
        skipIfUnsupportMultiNPU(2): skipIfUnsupportMultiNPU(3),
    }
    with use_chip(chip):
        for met, unmet in conditions.items():
            assert met(abs)(-1) == 1
            with pytest.raises(unittest.SkipTest):
                unmet(abs)(-1)


def test_variants_and_inputs():
    @decorator.instantiate_tests
    class Tests:
        @decorator.Dtypes(torch.half, torch.float)
        @decorator.Formats(0, 2)
        def test(self, device, dtype, npu_format):
            return common_utils.create_dtype_tensor([1, 1, 2, 2], dtype, npu_format, device=device)

    names = {name for name in vars(Tests) if name.startswith("test")}
    assert names == {f"test_float{bits}_{number}" for bits in (16, 32) for number in (0, 2)}
    host, card = Tests().test_float16_2()
    assert_same(card, host)
    assert (card.is_npu, card.dtype, torch_npu.get_npu_format(card)) == (True, torch.half, 2)
    case.assertRtolEqual(*zip(*common_utils.test_2args_broadcast(torch.add), strict=True))
