"""Strict mode refuses nothing beyond op_dtypes.tsv and the rank limit."""

import re
import warnings

import pytest
import torch

import torch_npu_sim
from npu_sim_tools._native import all_op_dtypes
from support.opinfo import entries, invoke, on, samples, tensors_in

SAMPLES_PER_DTYPE = 6
NAMES = {
    "bool": "bool", "uint8": "u8", "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64",
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "complex64": "c64",
    "complex128": "c128",
}  # fmt: skip
ROWS = {row.aten_op: row for row in all_op_dtypes()}


# The first needs .double() to give float64, which on the chip it does not.
SKIPPED = {"nn.functional.linear_cross_entropy.chunked", "to_sparse"}


@pytest.mark.parametrize("op", entries("refusals", SKIPPED))
def test_only_listed_refusals(op):
    warnings.simplefilter("ignore")
    for chip, column in (("A2", "a2_a3"), ("Ascend950", "a950")):
        for dtype in op.supported_dtypes("cpu"):
            if str(dtype).removeprefix("torch.") not in NAMES:
                continue
            for _, call in zip(range(SAMPLES_PER_DTYPE), samples(op, dtype), strict=False):
                with torch_npu_sim.use_chip(chip), torch_npu_sim.trace() as trace:
                    invoke(op, on("npu", op, call))
                for finding in trace.findings:
                    if finding.kind != torch_npu_sim.Kind.REFUSED:
                        continue
                    if "contiguous_format" in finding.detail:
                        assert re.search("channels_last", str(call[1]))
                    elif "8 dimensions" in finding.detail:
                        assert max(tensor.dim() for tensor in tensors_in(call)) > 8
                    else:
                        assert NAMES[finding.dtype] not in getattr(ROWS[finding.op], column)
                        # Nor may a common dtype fail on a rare one that a step converts it to.
                        assert dtype not in (torch.float16, torch.float32)
