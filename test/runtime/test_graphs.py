"""Graph capture. Expected values are the CPU's, or those of the same calls without a graph."""

import copy

import pytest
import torch
import torch_npu

from support import assert_near, assert_same, npu
from torch_npu_sim import Kind, trace, use_chip


def captured(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        assert torch.npu.is_current_stream_capturing()
        result = function()
    assert not torch.npu.is_current_stream_capturing()
    return graph, result


def test_capture_runs_nothing_and_replay_uses_the_same_memory():
    x, count = npu([1, 2]), npu([0], torch.int64)
    graph, y = captured(lambda: (count.add_(1), (x * 2 + 1)[1:].exp2())[1])
    assert (count.item(), y.item()) == (0, 0)
    address = y.data_ptr()
    for step, value in enumerate([2, 3], 1):
        x.fill_(value)
        graph.replay()
        assert (count.item(), y.item(), y.data_ptr()) == (step, 2 ** (2 * value + 1), address)


def test_host_values_are_fixed_at_capture_but_pinned_memory_is_read_again():
    x, factor = npu([1], torch.float32), torch.tensor(2.0)
    source, target = torch.ones(1).pin_memory(), torch.zeros(1).pin_memory()
    graph, _ = captured(
        lambda: target.copy_(x.copy_(source, non_blocking=True) * factor, non_blocking=True)
    )
    factor.fill_(100), source.fill_(7)
    assert target.item() == 0
    graph.replay()
    assert target.item() == 14


def test_replays_draw_fresh_numbers():
    x = torch.ones(64).npu()
    torch.npu.manual_seed(1)
    graph, y = captured(lambda: torch.nn.functional.dropout(x) + torch.rand_like(x))
    replayed = [(graph.replay(), y.cpu())[1] for _ in range(2)]
    torch.npu.manual_seed(1)
    assert_same(replayed, [torch.nn.functional.dropout(x) + torch.rand_like(x) for _ in range(2)])
    assert not replayed[0].equal(replayed[1])


def test_a_replay_obeys_the_chip_and_is_traced():
    with use_chip("910A"):
        x = npu([12])
        with trace() as at_capture:
            graph, y = captured(x.exp)
        assert not at_capture.findings
        assert not torch.npu.get_npu_overflow_flag()
        with trace() as at_replay:
            graph.replay()
        assert y.item() == 65504
        assert [finding.kind for finding in at_replay.findings] == [Kind.OVERFLOW]


def test_a_training_step():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3)
    )
    twin, data = copy.deepcopy(model).npu(), torch.randn(4, 5, 4)

    def step(model, x):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()

    fixed = torch.empty(5, 4, device="npu")
    graph, _ = captured(lambda: step(twin, fixed))
    for x in data:
        fixed.copy_(x)
        graph.replay()
        step(model, x)
    assert_near(twin.state_dict(), model.state_dict())


def test_graphed_callables():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    samples = [(torch.zeros(2, 4, device="npu", requires_grad=True),) for _ in range(2)]
    twin, last = torch.npu.make_graphed_callables(
        (copy.deepcopy(model).npu(), lambda x: {"y": x.sin().exp()}), tuple(samples)
    )
    for x in torch.randn(3, 2, 4):
        x, on_card = x.clone().requires_grad_(), x.npu().requires_grad_()
        expected, actual = model(x).sin().exp(), last(twin(on_card))["y"]
        assert_near(actual, expected)
        assert_near(
            torch.autograd.grad(actual.sum(), [on_card, *twin.parameters()]),
            torch.autograd.grad(expected.sum(), [x, *model.parameters()]),
        )


def test_intermediate_results_are_freed_as_they_were_at_capture():
    x = torch.ones(2**18).npu()

    def chain():
        y = x
        for _ in range(50):
            y = y + 1
        return y

    before = torch.npu.memory_allocated()
    graph, y = captured(chain)
    torch.npu.reset_peak_memory_stats()
    graph.replay()
    assert torch.npu.max_memory_allocated() - before < 4 * x.nbytes
    assert y[0].item() == 51


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: x[0].item(), "Reading a value"),
        (lambda x: x.equal(x), "Reading a value"),
        (lambda x: x.cpu(), "A transfer"),
        (lambda x: x.copy_(torch.ones(2), non_blocking=True), "A transfer"),
        (lambda x: torch.tensor([1.0], device="npu"), "A transfer"),
        (lambda x: x.nonzero(), "Taking a shape"),
        (lambda x: x[x > 0], "Taking a shape"),
        (lambda x: x.unique(), "Taking a shape"),
        (lambda x: torch.special.airy_ai(x), "Running on the CPU"),
        (lambda x: torch.npu.synchronize(), "Synchronizing the device"),
        (lambda x: torch.npu.current_stream().synchronize(), "Synchronizing a stream"),
    ],
)
def test_the_host_cannot_wait_during_capture(work, cause):
    x = npu([1, 2], torch.float32)
    with pytest.raises(RuntimeError, match=f"{cause}.*107027"):
        captured(lambda: work(x))
    assert (x + 1).tolist() == [2, 3]


def test_bad_arguments_raise_at_capture_and_bad_values_at_replay():
    x, index = npu([1, 2]), npu([9], torch.int64)
    with pytest.raises(RuntimeError, match="must match"):
        captured(lambda: x.add_(torch.cat([x, x])))
    graph, y = captured(lambda: (x + 1).index_select(0, index))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        graph.replay()
    index.fill_(1)
    graph.replay()
    assert y.item() == 3


@pytest.mark.parametrize("free", [list.clear, lambda held: held[0].untyped_storage().resize_(0)])
def test_a_replay_on_freed_memory_is_an_error(free):
    held = [npu([1, 2])]
    graph, _ = captured(lambda: held[0] + 1)
    free(held)
    with pytest.raises(RuntimeError, match=r"freed memory.* add"):
        graph.replay()


@pytest.mark.parametrize("joins", [True, False])
def test_a_forked_stream_must_be_joined(joins):
    x, side = npu([1]), torch.npu.Stream()

    def fork():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            x.add_(1)
        if joins:
            torch.npu.current_stream().wait_stream(side)

    if joins:
        captured(fork)[0].replay()
    else:
        with pytest.raises(RuntimeError, match=r"107025.*not joined"):
            captured(fork)
    assert x.item() == 1 + joins


def test_another_stream_is_not_captured():
    x = npu([1])

    def beside():
        with torch.npu.stream(torch.npu.default_stream()):
            x.add_(1)

    captured(beside)[0].replay()
    assert x.item() == 2


def test_a_graphs_states():
    graph = torch.npu.NPUGraph()
    for call in (graph.replay, graph.pool):
        with pytest.raises(RuntimeError, match="without a preceding successful capture"):
            call()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    pool = torch.npu.graph_pool_handle()
    for _ in range(2):
        with torch.npu.graph(graph, pool):
            pass
        assert graph.pool() == pool
        with pytest.raises(RuntimeError, match="already owns"), torch.npu.graph(graph):
            pass
        graph.reset()


def test_a_replay_waits_while_its_task_is_updated():
    x, y = npu([1]), npu([0])
    event, side = torch.npu.ExternalEvent(), torch.npu.Stream()

    def work():
        stream = torch.npu.current_stream()
        event.wait(stream), event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.add(x, 1, out=y)
        return torch.npu.graph_task_group_end(stream), y * 2

    graph, (handle, z) = captured(work)
    for addend in (10, 20):
        graph.replay()
        assert not torch.npu.current_stream().query()
        for wait in (torch.npu.synchronize, z.item):
            with pytest.raises(RuntimeError, match="would wait forever"):
                wait()
        with torch.npu.stream(side):
            torch.npu.graph_task_update_begin(side, handle)
            torch.add(x, addend, out=y)
            torch.npu.graph_task_update_end(side)
            event.record(side)
        assert z.item() == 2 * (1 + addend)


def test_update_gives_attention_its_lengths():
    query, key = torch.randn(1, 2, 1, 16).half().npu(), torch.randn(1, 2, 8, 16).half().npu()

    def attend(length):
        return torch_npu.npu_fused_infer_attention_score(
            query, key, key, num_heads=2, input_layout="BNSD", actual_seq_lengths_kv=[length]
        )[0]

    with use_chip("A2"):
        graph, y = captured(lambda: attend(8), auto_dispatch_capture=True)
        for calls, length in (("update replay", 3), ("replay update", 5)):
            for call in calls.split():
                graph.update(
                    [{"actual_seq_lengths_kv": [length]}]
                ) if call == "update" else graph.replay()
            assert_same(y, attend(length))
