"""Strict mode refuses nothing beyond what the records say, and the chip-wide rules."""

import itertools
import re
import warnings

import pytest
import torch

import torch_npu_sim
from support.opinfo import entries, invoke, on, samples, tensors_in
from support.records import RECORDS

SAMPLES_PER_DTYPE = 6

# The first needs .double() to give float64, which on the chip it does not.
SKIPPED = {"nn.functional.linear_cross_entropy.chunked", "to_sparse"}


def has_fact(finding, *facts):
    base = finding.op.partition(".")[0].removesuffix("_")
    records = (record for key, record in RECORDS.items() if key.partition(".")[0] == base)
    return any(fact[0] in facts for record in records for fact in record)


@pytest.mark.parametrize("op", entries("refusals", SKIPPED))
def test_only_listed_refusals(op, switches):
    warnings.simplefilter("ignore")
    torch.npu.use_compatible_impl(True)  # Some samples are made from pooling indices.
    for dtype in op.supported_dtypes("cpu"):
        if dtype.is_floating_point and dtype.itemsize == 1:
            continue
        for call in itertools.islice(samples(op, dtype), SAMPLES_PER_DTYPE):
            for chip in ("A2", "A5"):
                with torch_npu_sim.use_chip(chip), torch_npu_sim.trace() as trace:
                    invoke(op, on("npu", op, call))
                for finding in trace.findings:
                    if finding.kind != torch_npu_sim.Kind.REFUSED:
                        continue
                    if re.search("(?i)contiguous.* (format|supported)|_format", finding.detail):
                        assert re.search("channels_last", str(call[1]))
                    elif "8 dimensions" in finding.detail:
                        assert max(tensor.dim() for tensor in tensors_in(call)) > 8
                    elif re.search("not implemented for|only supported Float", finding.detail):
                        assert has_fact(finding, "takes"), finding
                        # Nor may the common dtype fail on a rare one that a step converts it to.
                        assert dtype != torch.float32, finding
                    else:
                        assert has_fact(finding, "refuses", "limit", "absent"), finding
