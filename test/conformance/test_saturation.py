"""OpInfo with extreme inputs on a saturating chip: computing ops saturate; moving ops do not."""

import warnings

import pytest
import torch

import torch_npu_sim
from support import INF, NAN, assert_same
from support.opinfo import UNINITIALISED, entries, invoke, on, samples, tensors_in
from torch_npu_sim import _C

SAMPLES_PER_DTYPE = 12

# Written from the rule in docs/numerics.md, not from the table in the source.
MOVING = set(
    """
    H T mH mT __getitem__ _chunk_cat _unsafe_masked_index alias_copy as_strided as_strided_copy
    as_strided_scatter atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to
    cartesian_prod cat chunk clone column_stack combinations complex conj conj_physical
    constant_pad_nd contiguous diag diag_embed diagflat diagonal diagonal_copy diagonal_scatter
    dsplit dstack expand expand_as expand_copy fft.fftshift fft.ifftshift fill flatten flip fliplr
    flipud gather hsplit hstack index_copy index_fill index_select linalg.diagonal masked_fill
    masked_scatter masked_select meshgrid movedim msort narrow narrow_copy
    nn.functional.channel_shuffle nn.functional.embedding
    nn.functional.max_unpool1d nn.functional.max_unpool2d
    nn.functional.max_unpool3d nn.functional.pad nn.functional.pixel_shuffle
    nn.functional.pixel_unshuffle nn.functional.unfold permute permute_copy positive ravel real
    repeat repeat_interleave reshape reshape_as resize_ resize_as_ resolve_conj resolve_neg roll
    rot90 select select_scatter slice slice_scatter sort split split_with_sizes
    split_with_sizes_copy squeeze squeeze_copy stack t t_copy take take_along_dim tensor_split tile
    topk transpose transpose_copy tril triu imag view_as_real
    unbind unbind_copy unflatten unfold unfold_copy unique
    unique_consecutive unsafe_chunk unsafe_split unsqueeze unsqueeze_copy view view_as
    view_as_complex view_copy vsplit vstack where
    """.split()  # noqa: SIM905
)

# These leave some elements alone: the first in place, the rest when an option makes them a copy.
PARTIAL_IN_PLACE = {
    "index_add",
    "index_put",
    "index_reduce",
    "put",
    "scatter",
    "scatter_add",
    "scatter_reduce",
}
PARTIAL = PARTIAL_IN_PLACE | {
    "bfloat16",
    "cfloat",
    "diff",
    "float",
    "half",
    "logdet",
    "nn.functional.embedding",
}
PARTIAL |= {
    f"nn.functional.{name}"
    for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
}

# LAPACK may loop forever or read out of bounds on non-finite input, so these get only large values.
NEEDS_FINITE = ("linalg.", "svd", "pca_lowrank", "pinverse", "norm", "cholesky", "matrix_exp")

# An overflow in a step makes their SVD fail on the CPU.
MADE_VALID = {"linalg.pinv", "pca_lowrank", "svd_lowrank"}

# These either return uninitialised memory or make sparse tensors.
SKIPPED = {"to_sparse", *UNINITIALISED}
# No chip has this op, and its second result is the CPU's private state.
SKIPPED.add("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")


def make_extreme(call, dtype, finite):
    largest = torch.finfo(dtype).max
    specials = torch.tensor([largest, -largest, 0] + [INF, -INF, NAN] * (not finite), dtype=dtype)
    for tensor in tensors_in(call):
        if tensor.dtype == dtype:
            memory = torch.empty(0, dtype=dtype).set_(tensor.untyped_storage())
            chosen = torch.rand(memory.shape) < 0.4
            memory[chosen] = specials[torch.randint(len(specials), (int(chosen.sum()),))]


def bits(tensor):
    return (
        tensor.detach()
        .cpu()
        .flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
    )


def moves(op, call):
    accumulates = call[1].get("accumulate") or call[1].get("reduce") or call[0][-1] is True
    if op.name in ("index_put", "put", "scatter"):
        return not accumulates
    return op.name in MOVING and "max_norm" not in call[1]


def check_sample(op, function, call, dtypes):
    host_call, device_call = on("cpu", op, call), on("npu", op, call)
    try:
        expected = tensors_in(invoke(function, host_call))
    except (RuntimeError, ValueError, AssertionError, IndexError) as error:
        # The device must reject these values too, unless saturating a step has made them valid.
        try:
            results = tensors_in(invoke(function, device_call))
        except type(error):
            return
        assert all(got.cpu().isfinite().all() for got in results if got.dtype in dtypes)
        assert op.name in MADE_VALID
        return
    actual, on_cpu = _C.count_cpu_routes(lambda: tensors_in(invoke(function, device_call)))
    for got, wanted in zip(actual, expected, strict=True):
        if moves(op, call):
            assert torch.equal(bits(got), bits(wanted))
        elif got.dtype in dtypes and not on_cpu:
            special = ~got.cpu().isfinite()
            if op.name in PARTIAL and (function is not op or op.name not in PARTIAL_IN_PLACE):
                # What is left must be the input's own, which test_saturation_rule.py pins down.
                assert_same(got.cpu()[special], wanted[special])
            else:
                assert not special.any() or returns_input(got, function is op, device_call)


def returns_input(result, functional, call):
    """Like sum_to_size, when there is nothing to do."""
    memory = {tensor.untyped_storage()._cdata for tensor in tensors_in(call)}
    return functional and result.untyped_storage()._cdata in memory


@pytest.mark.parametrize("op", entries("saturation", SKIPPED))
def test_extreme_inputs(op):
    warnings.simplefilter("ignore")
    for chip, dtype, saturated in [
        ("Ascend910A", torch.float32, (torch.float16, torch.float32)),
        ("Ascend910A", torch.float16, (torch.float16, torch.float32)),
        ("Ascend910A", torch.complex64, (torch.complex64, torch.float32)),
        ("A2", torch.bfloat16, (torch.float16, torch.bfloat16)),
    ]:
        if dtype not in op.supported_dtypes("cpu"):
            continue
        with torch_npu_sim.use_chip(chip, saturate=True, strict=False):
            for _, call in zip(range(SAMPLES_PER_DTYPE), samples(op, dtype), strict=False):
                call = on("cpu", op, call)
                make_extreme(
                    call, dtype, finite=op.name.startswith(NEEDS_FINITE) and op.name not in MOVING
                )
                check_sample(op, op, call, saturated)
                if op.inplace_variant:
                    check_sample(op, op.inplace_variant, call, saturated)
