"""Every OpInfo entry gives in a replay what it gives without a graph, or cannot be captured."""

import itertools
import warnings

import pytest
import torch

from support import assert_same
from support.opinfo import UNINITIALISED, entries, invoke, on, samples, tensors_in

# With some offsets, embedding_bag's private results get the meta kernel's sizes, which differ.
SKIPPED = {"nn.functional.embedding_bag", "to_sparse", *UNINITIALISED}


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("op", entries("graphs", SKIPPED))
def test_replay_equals_eager(op):
    warnings.simplefilter("ignore")
    supported = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str)
    for sample in itertools.islice(samples(op, dtype), 6):
        eager_call, call = on("npu", op, sample), on("npu", op, sample)
        expected, graph = invoke(op, eager_call), torch.npu.NPUGraph()
        try:
            with torch.npu.graph(graph):
                actual = op(*call[0], **call[1])
        except RuntimeError as error:
            assert "107027" in str(error)  # noqa: PT017
            pytest.skip(str(error).partition(" makes the host")[0])
        invoke(graph.replay, ((), {}))
        assert_same(tensors_in((actual, call)), tensors_in((expected, eager_call)))
