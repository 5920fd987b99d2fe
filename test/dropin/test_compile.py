"""torch.compile, with the backends and options that a card has."""

import pytest
import torch
import torch_npu

from support import assert_same, needs_torch, npu
from torch_npu_sim import use_chip


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def overflows(x):
    return torch_npu.npu_swiglu(x) * 300


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"mode": "reduce-overhead"},
        {"mode": "max-autotune", "dynamic": True},
        {"options": {"npu_backend": "mlir", "triton.cudagraphs": True}},
        {"backend": "npu", "options": {"frozen_parameter": True}},
        {"backend": "npugraph_ex", "options": {"capture_error_mode": "relaxed"}},
        {"backend": "npugraphs"},
    ],
    ids=str,
)
def test_every_backend_keeps_the_chips_rules(arguments):
    compiled = torch.compile(overflows, fullgraph=True, **arguments)
    with use_chip("A2", saturate=True):
        assert compiled(npu([[20, 20]])).item() == 65504
    with use_chip("910A"), pytest.raises(RuntimeError, match=r"(?i)swi_?glu"):
        compiled(npu([[20, 20]]))


@pytest.mark.parametrize(
    ("backend", "option", "phrase"),
    [
        ("inductor", "unknown", "Unexpected optimization option"),
        ("inductor", "enable_shape_handling", "not simulated"),
        ("npu", "deadlock_check", "Invalid option"),
        ("npugraph_ex", "unknown", "Invalid option"),
    ],
)
def test_bad_options(backend, option, phrase):
    with pytest.raises(RuntimeError, match=phrase):
        torch.compile(overflows, backend=backend, options={option: True})(npu([[1, 1]]))


def test_only_graphs_on_the_host_reach_inductor():
    class ReachedInductor(Exception):
        pass

    def stop(graph):  # Before it starts the C++ compiler, which is slow.
        raise ReachedInductor

    with torch._inductor.config.patch(pre_grad_custom_pass=stop, force_disable_caches=True):
        assert torch.compile(lambda x: (x.npu() + 1).cpu())(torch.ones(1)).item() == 2
        with pytest.raises(RuntimeError, match="ReachedInductor"):
            torch.compile(lambda x: x + 1)(torch.ones(1))


@needs_torch("2.13")
def test_code_is_never_generated_for_the_device():
    program = torch.export.export(torch.nn.Softmax(0), (npu([1, 2]),))
    with pytest.raises(RuntimeError, match="as AOTInductor does, is not simulated"):
        torch._inductor.aoti_compile_and_package(program)


def test_queries_are_constants_until_their_answers_change():
    @torch.compile(fullgraph=True)
    def describe(x):
        name = torch.npu.get_device_properties(0).name
        return x + torch.npu.current_device() + 10 * torch.npu.is_bf16_supported(), name

    x = npu([0])
    with use_chip("A2"):
        assert describe(x) == (10, "Ascend910B3")
        with torch.npu.device(1):
            assert describe(x)[0] == 11
    with use_chip("910A"):
        assert describe(x) == (0, "Ascend910A")


@needs_torch("2.13")
def test_streams_and_autocast_stay_in_one_graph():
    def function(x):
        side = torch.npu.Stream()
        with torch.npu.stream(side), torch.npu.amp.autocast():
            y = x @ x
        torch.npu.current_stream().wait_stream(side)
        torch.npu.synchronize()
        return y

    x = torch.randn(2, 2).npu()
    assert_same(torch.compile(function, fullgraph=True)(x), function(x))
