"""Storage formats. The ids, sizes and phrases are those of torch_npu's format tests and sources."""

import io

import pytest
import torch
from torch_npu import Format, empty_with_format, get_npu_format, npu_format_cast, npu_format_cast_

from support import assert_same, needs_torch, run_code
from torch_npu_sim import use_chip


def on_card(*shape, dtype=torch.float16):
    return (torch.rand(shape) * 100).to(dtype).npu()


@pytest.mark.parametrize(
    ("shape", "expected"), [((), 2), ((2, 3, 4), 2), ((2, 3, 4, 5), 0), ((2, 3, 4, 5, 6), 30)]
)
def test_the_default_follows_the_rank_of_the_storage(shape, expected):
    x = on_card(*shape)
    assert get_npu_format(x) is get_npu_format(x.view(-1)) is Format(expected)
    assert str(get_npu_format(x)) == Format(expected).name


def test_plain_formats_only_change_the_label():
    x = on_card(2, 3, 4, 5).transpose(0, 1)
    for plain in (Format.NCHW, Format.NHWC, Format.ND, Format.NCDHW):
        assert npu_format_cast(x, plain) is x
        assert get_npu_format(x[0]) == plain


@pytest.mark.usefixtures("on_910a")
@pytest.mark.parametrize("cast", [npu_format_cast, npu_format_cast_])
def test_a_chain_of_casts_keeps_the_values(cast):
    for shape, chain in {
        (2, 2, 4, 4): [2, 3, 0, 4, 0, 29, 0, 2, 4, 3, 1, 29],
        (2, 2, 2, 2, 4): [30, 33, 30, 2, 33, 2, 32, 27, 30],
    }.items():
        x = on_card(*shape)
        values = x.cpu()
        for wanted in chain:
            x = cast(x, wanted)
            assert get_npu_format(x) == get_npu_format(torch.nn.Parameter(x)[1]) == wanted
            assert_same(x, values)


@pytest.mark.usefixtures("on_910a")
def test_a_format_that_does_not_suit_the_rank():
    assert get_npu_format(npu_format_cast(npu_format_cast(on_card(2, 2, 4, 4), 3), 2)) == 0
    assert get_npu_format(npu_format_cast(on_card(12), 29)) == 2
    assert get_npu_format(npu_format_cast(on_card(4, 3).view(12), 29)) == 29
    with pytest.raises(RuntimeError, match=r"dim \(\[2, 3\]\) cannot convert to NDC1HWC0"):
        npu_format_cast(on_card(2, 3), 32)
    with pytest.raises(RuntimeError, match="unsupported cast from FRACTAL_NZ to NC1HWC0"):
        npu_format_cast(npu_format_cast(on_card(2, 2, 4, 4), 29), 3)
    with pytest.raises(RuntimeError, match="customize_dtype is not supported"):
        npu_format_cast(on_card(2, 3), 29, customize_dtype=torch.int32)
    for unknown in (Format.UNDEFINED, Format.HWCN, 7, 285):
        with pytest.raises(RuntimeError, match=f"unknown format type:{int(unknown)}"):
            npu_format_cast(on_card(2, 3), unknown)


@pytest.mark.usefixtures("on_910a")
@pytest.mark.parametrize(
    ("acl_format", "shape", "dtype", "stored"),
    [
        (29, (15, 17), torch.float16, (2, 1, 16, 16)),
        (29, (15, 17), torch.int32, (2, 1, 16, 16)),
        (29, (3, 15, 33), torch.int8, (3, 2, 1, 16, 32)),
        (3, (2, 3, 5, 7), torch.float32, (2, 1, 5, 7, 16)),
        (3, (17,), torch.float32, (1, 2, 1, 1, 16)),
        (4, (2, 3, 5, 7), torch.float16, (35, 1, 16, 16)),
        (32, (2, 3, 4, 5, 7), torch.float16, (2, 4, 1, 5, 7, 16)),
        (33, (2, 3, 4, 5, 7), torch.float16, (140, 1, 16, 16)),
    ],
)
def test_storage_is_padded_to_whole_blocks(acl_format, shape, dtype, stored):
    for x in (
        npu_format_cast(on_card(*shape, dtype=dtype), acl_format),
        empty_with_format(shape, dtype=dtype, device="npu", acl_format=acl_format),
    ):
        assert (x.shape, get_npu_format(x)) == (shape, acl_format)
        assert x.untyped_storage().nbytes() == torch.Size(stored).numel() * dtype.itemsize
        assert torch.ops.npu.get_storage_size(x) == torch.Size(stored).numel()
        with pytest.raises(RuntimeError, match="resize a storage without base format"):
            x.untyped_storage().resize_(0)


@pytest.mark.usefixtures("on_910a")
def test_views_gradients_and_the_tensor_overloads():
    x = on_card(4, 16).requires_grad_()
    blocked = npu_format_cast(x.t(), 29)
    assert (blocked.stride(), get_npu_format(x)) == ((1, 16), 2)
    (blocked * 2).sum().backward()
    assert_same(x.grad, torch.full_like(x, 2))
    target = npu_format_cast(on_card(16, 4), blocked)
    assert npu_format_cast_(target, x.detach().t()) is target
    assert get_npu_format(target) == 29
    assert_same(target, x.t())


def test_the_950_takes_nz_for_weights():
    assert get_npu_format(npu_format_cast(on_card(8, 8, dtype=torch.int8), 29)) == 29
    assert get_npu_format(npu_format_cast(on_card(8, 8, dtype=torch.int32), 29)) == 50
    weight = on_card(16, 32)
    blocked = npu_format_cast(weight, 29)
    assert_same(npu_format_cast(blocked, 2), weight)
    for x, acl_format, phrase in [
        (on_card(8), 29, "between 2 and 6"),
        (on_card(1, 8), 29, "axis k of srcTensor cannot be equal to 1"),
        (on_card(2, 2, 2, 2, dtype=torch.float32), 29, "between 2 and 3"),
        (on_card(8, 8, dtype=torch.int64), 29, "dtype of srcTensor"),
        (blocked.t(), 2, "non-contiguous tensor with internal format FRACTAL_NZ"),
    ]:
        with pytest.raises(RuntimeError, match=phrase):
            npu_format_cast(x, acl_format)


def test_on_the_950_only_products_and_reads_take_an_internal_format():
    x, weight = on_card(2, 4, 16) / 100, on_card(8, 16) / 100
    blocked = npu_format_cast(weight, 29)
    assert_same(torch.nn.functional.linear(x, blocked), torch.nn.functional.linear(x, weight))
    assert_same(blocked.cpu(), weight)
    with pytest.raises(RuntimeError, match=r"operator mul.* do not support internal format"):
        blocked * 2
    for copy in (blocked.clone, blocked.float, lambda: blocked.copy_(weight.cpu())):
        with pytest.raises(RuntimeError, match="internal format"):
            copy()
    with use_chip("A5", strict=False):
        assert_same(blocked * 2, weight * 2)


def test_before_the_950_an_internal_format_needs_a_jit_kernel():
    with use_chip("Ascend310P3"):
        blocked = npu_format_cast(on_card(8, 16), 29)
        assert_same(blocked.clone().neg(), -blocked.cpu())
        with pytest.raises(RuntimeError, match="npu_swiglu do not support internal format"):
            torch.ops.npu.npu_swiglu(blocked)


@needs_torch("2.8")  # An older one keeps the table of such hooks to itself.
@pytest.mark.parametrize("acl_format", [1, 29])
def test_a_checkpoint_keeps_the_format(acl_format):
    with use_chip("Ascend310P3"):
        weight = torch.nn.Parameter(npu_format_cast(on_card(15, 17), acl_format))
        torch.save(weight, file := io.BytesIO())
        for device in ("npu", "cpu"):
            loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
            assert_same(loaded, weight)
            assert device == "cpu" or get_npu_format(loaded) == acl_format


def test_allow_internal_format():
    done = run_code(
        """
        import pytest, torch_npu
        def cast_on(*chips):
            formats = []
            for chip in chips:
                with torch_npu_sim.use_chip(chip):
                    x = torch_npu.npu_format_cast(torch.ones(32, 32, dtype=torch.int8).npu(), 29)
                    formats.append(torch_npu.get_npu_format(x))
            return formats
        assert cast_on("910A", "310P3", "310B1", "A2", "A3", "A5") == [29, 29, 29, 2, 2, 29]
        with pytest.warns(UserWarning, match="has been reverted to False"):
            torch.npu.config.allow_internal_format = True
        assert cast_on("A2", "A3") == [29, 29]
        with torch_npu_sim.use_chip("A2"):
            x = torch.ones(15, 17, dtype=torch.int32).npu()
            x = torch_npu.npu_format_cast(x, 29, customize_dtype=torch.int32)
            assert x.untyped_storage().nbytes() == 1536
        torch.npu.config.allow_internal_format = False
        assert cast_on("910A", "A3") == [2, 2]
        assert not hasattr(torch.npu.config, "allow_internal_format")
        """
    )
    assert done.stderr.count("allow_internal_format=False, tensor will be created") == 1
