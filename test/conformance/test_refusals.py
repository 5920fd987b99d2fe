"""Strict mode refuses nothing beyond op_records.txt and the rank limit."""

import re
import warnings

import pytest
import torch

import torch_npu_sim
from support.opinfo import entries, invoke, on, samples, tensors_in
from support.records import DTYPES, RECORDS, listed_dtypes

SAMPLES_PER_DTYPE = 6

# The first needs .double() to give float64, which on the chip it does not.
SKIPPED = {"nn.functional.linear_cross_entropy.chunked", "to_sparse"}


def is_unlisted(finding, family):
    base = finding.op.partition(".")[0].removesuffix("_")
    lists = (listed_dtypes(key, family) for key in RECORDS if key.partition(".")[0] == base)
    return any(listed and getattr(torch, finding.dtype) not in listed for listed in lists)


@pytest.mark.parametrize("op", entries("refusals", SKIPPED))
def test_only_listed_refusals(op):
    warnings.simplefilter("ignore")
    for chip in ("A2", "A5"):
        for dtype in op.supported_dtypes("cpu"):
            if dtype not in DTYPES.values():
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
                        assert is_unlisted(finding, chip), finding
                        # Nor may a common dtype fail on a rare one that a step converts it to.
                        assert dtype not in (torch.float16, torch.float32)
