"""Where torch_npu's Python differs from CUDA's. Expectations follow torch_npu 2.13.0's source."""

import json

import pytest
import torch
import torch_npu
from torch import nn

from support import assert_near, npu, run, run_code, write
from torch_npu_sim import use_chip


def test_argument_names_and_types():
    assert torch.npu.get_device_name(device_name=1) == "Ascend950"
    assert torch.npu.get_device_properties(torch.npu.device(1)).name == "Ascend950"
    assert [torch.npu.can_device_access_peer(0, card) for card in (0, 1)] == [False, True]
    assert torch.npu.get_amp_supported_dtype() == [torch.half, torch.bfloat16, torch.float]
    assert nn.Linear(1, 1).npu(1).weight.device.index == 1
    for call in (
        lambda: torch.npu.get_device_properties(device=0),
        lambda: torch.npu.set_per_process_memory_fraction(1),
        lambda: nn.Linear(1, 1).npu("npu:0"),
        lambda: nn.Linear(1, 1).npu(torch.device("npu")),
    ):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.npu.mem_get_info(2)
    with pytest.raises(RuntimeError, match="offset must be a multiple of 4"):
        torch.Generator("npu").set_offset(6)


@pytest.mark.parametrize(("text", "expected"), [("", None), ("8.6", (8, 6)), ("8", None)])
def test_capability_always_warns(text, expected, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", text)
    with pytest.warns(UserWarning, match="TORCH_NPU_DEVICE_CAPABILITY"):
        assert torch.npu.get_device_capability() == expected


def test_stream_and_event_handles():
    streams = [torch.npu.default_stream(0), torch.npu.default_stream(1), torch.npu.Stream()]
    assert len({0, *(stream.npu_stream for stream in streams)}) == 4
    assert torch.npu.current_stream().npu_stream == streams[0].npu_stream
    event, other_card = torch.npu.Event(), torch.npu.Stream(1)
    assert event.npu_event == 0
    with torch.npu.StreamContext(other_card):
        assert torch.npu.current_stream().record_event(event) is event
    assert (event.npu_event != 0, event.device.index) == (True, 1)
    assert (torch.npu.current_stream(), torch.npu.current_stream(1)) == tuple(streams[:2])
    assert isinstance(other_card.record_event(), torch.npu.Event)


def test_memory_reports_agree():
    x = torch.empty(2**22, dtype=torch.uint8, device="npu:1")
    allocated = torch.npu.memory_allocated(x.device)
    nested = torch.npu.memory_stats_as_nested_dict(1)
    assert nested["allocated_bytes"]["all"]["current"] == allocated >= 2**22
    row = next(line for line in torch.npu.memory_summary(1).splitlines() if "Allocated" in line)
    assert row.split("|")[2].split() == [str(allocated // 1024), "KB"]
    with pytest.warns(DeprecationWarning, match="renamed"):
        assert torch.npu.memory_cached(1) == torch.npu.memory_reserved(1)


@pytest.mark.usefixtures("on_910a")
def test_the_scalers_own_flag_functions():
    scaler = torch_npu.npu.amp.grad_scaler.GradScaler
    assert not scaler.get_npu_overflow_flag()
    npu([60000]) * 2
    assert scaler.get_npu_overflow_flag()
    scaler.clear_npu_overflow_flag()
    assert not torch.npu.get_npu_overflow_flag()


@pytest.mark.parametrize(("chip", "expected"), [("910A", False), ("310P3", False), ("A2", True)])
def test_foreach_is_the_default_only_on_newer_chips(chip, expected):
    with use_chip(chip), torch.profiler.profile() as profile:
        weight = nn.Parameter(npu([1], torch.float32))
        weight.grad = torch.ones_like(weight)
        torch.optim.SGD([weight], lr=1).step()
    assert any("_foreach_" in event.name for event in profile.events()) == expected


def test_complex_tensors_need_jit_mode_off():
    host = torch.ones(2, dtype=torch.complex64)
    with use_chip("310P3"), pytest.raises(RuntimeError, match="do not support Complex dtype"):
        host.npu()
    with use_chip("A2"):
        assert_near(host.npu(), host)


def test_start_up():
    run_code(
        """
        import os, pytest
        assert torch.npu.memory_stats() == {} and torch.npu.max_memory_allocated() == 0
        assert not torch.npu.is_initialized()

        class OnTheCard(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return torch.ones(1).npu()

        with pytest.raises(RuntimeError, match="Cannot re-initialize NPU in forked subprocess"):
            forked = {"num_workers": 1, "multiprocessing_context": "fork"}
            next(iter(torch.utils.data.DataLoader(OnTheCard(), sampler=[0], **forked)))

        for settings, phrase in {
            "backend:native": "Unrecognized key 'backend'",
            "expandable_segments:true": "Expected a single True/False",
            "expandable_segments:True,max_split_size_mb:512": "cannot be enabled with",
            "per_process_memory_fraction:2": "is invalid",
        }.items():
            os.environ["PYTORCH_NPU_ALLOC_CONF"] = settings
            with pytest.raises((RuntimeError, ValueError), match=phrase):
                torch.ones(1, device="npu")
        os.environ["PYTORCH_ALLOC_CONF"] = (
            "roundup_power2_divisions:[256:1,>:4], per_process_memory_fraction:0.5"
        )
        with pytest.raises(RuntimeError, match="please set only one of them"):
            torch.ones(1, device="npu")
        del os.environ["PYTORCH_NPU_ALLOC_CONF"]
        assert torch.npu.get_per_process_memory_fraction() == 0.5
        torch.npu.memory._set_allocator_settings("per_process_memory_fraction:0.25")
        assert torch.npu.get_per_process_memory_fraction() == 0.25
        with pytest.raises(ValueError, match="unsupported setting: page_size"):
            torch.npu.memory._set_allocator_settings("page_size:1g")

        torch.npu.set_deterministic_level(1)
        assert not torch.empty(2**24, device="npu").isnan().any()  # Fresh pages are zero.
        torch.utils.deterministic.fill_uninitialized_memory = True
        assert torch.empty(3, device="npu").isnan().all()
        """
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("AdamW", {"amsgrad": True}),
        ("SGD", {"momentum": 0.5}),
        ("Adadelta", {}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_fused_optimizers(name, options):
    weights = [nn.Parameter(torch.arange(3.0, device=device)) for device in ("npu", "cpu")]
    fused = getattr(torch_npu.optim, f"NpuFused{name}")(weights[:1], lr=0.1, **options)
    for weight, optimizer in zip(
        weights, [fused, getattr(torch.optim, name)(weights[1:], lr=0.1, **options)], strict=True
    ):
        for _ in range(3):
            weight.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_near(*weights)
    assert weights[0].grad.tolist() == [0] * 3
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        fused.zero_grad(set_to_none=True)
    weights[0].data = weights[0].data.bfloat16()
    with pytest.raises(TypeError, match="either float32 or float16"):
        fused.step()


def test_the_profiler_writes_host_times_and_says_so(tmp_path, recwarn):
    from torch_npu import profiler
    from torch_npu.npu import mstx

    scheduled = profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        experimental_config=profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1, mstx=True),
    )
    with scheduled as profile:
        for op in (torch.sin, torch.cos, torch.tan):
            mstx.mstx_range(f"my {op.__name__}")(op)(npu([1]))
            assert (mstx.range_push("outer"), mstx.range_pop(), mstx.range_pop()) == (0, 0, -1)
            profile.step()
    (path,) = tmp_path.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    trace = json.loads(path.read_text())
    names = {event.get("name") for event in trace["traceEvents"]}
    assert {"aten::cos", "my cos", "outer"} <= names
    assert not {"aten::sin", "aten::tan"} & names
    assert "the host's" in trace["torch_npu_sim"]
    assert any("the host's" in str(warning.message) for warning in recwarn)
    assert not hasattr(profile, "key_averages")


def test_raw_allocation():
    before = torch.npu.memory_allocated(1)
    pointer = torch.npu.caching_allocator_alloc(1024, 1)
    assert torch.npu.memory_allocated(1) == before + 1024
    torch.npu.caching_allocator_delete(pointer)
    assert torch.npu.memory_allocated(1) == before
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(pointer)


def test_generators_can_share_a_position():
    first, second = torch.Generator("npu").manual_seed(3), torch.Generator("npu")
    copy = first.clone_state()
    second.graphsafe_set_state(first.graphsafe_get_state())
    for generator in (first, second, first):
        assert_near(*(torch.rand(4, device="npu", generator=each) for each in (generator, copy)))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def causal(score, batch, head, row, column):
        return torch.where(row >= column, score, -torch.inf)

    host = torch.randn(1, 2, 4, 16, requires_grad=True)
    x = host.detach().npu().requires_grad_()
    expected = nn.functional.scaled_dot_product_attention(host, host, host, is_causal=True)
    actual = flex_attention(x, x, x, causal)
    assert_near(actual, expected)
    assert_near(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), host))
    with torch.autocast("npu"), torch.no_grad():
        assert flex_attention(x, x, x).dtype == torch.float16


def test_dtype_numbers():
    assert (torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2) == (290, 296)
    for name in ("float16", "bfloat16", "int32", "float8_e4m3fn"):
        cast = torch_npu.npu_dtype_cast(npu([1], torch.float32), getattr(torch_npu, name))
        assert cast.dtype == getattr(torch, name)
    with pytest.raises(NotImplementedError, match="not simulated"):
        torch_npu.npu_dtype_cast(npu([1]), torch_npu.float8_e8m0fnu)


def test_another_process_shares_a_tensor(tmp_path):
    script = """
        import pickle, pytest, torch, torch_npu_sim, torch_npu
        from torch.multiprocessing import reductions

        def receive(row, dropped, pickled, empty):
            row += dropped
            rebuild, arguments = pickle.loads(pickled)
            rebuild(*arguments[:6], 1, *arguments[7:]).mul_(10)  # As verl names its own card.
            assert (row.device.index, empty.shape, torch.npu.memory_allocated()) == (0, (0,), 0)
            with pytest.raises(RuntimeError, match="cloning before sending"):
                reductions.reduce_tensor(row)

        if __name__ == "__main__":
            x = torch.arange(4.0).view(2, 2).npu()
            allocated = torch.npu.memory_allocated()
            pickled = pickle.dumps(reductions.reduce_tensor(x[0]))
            assert torch.npu.memory_allocated() == allocated
            sent = x[1], torch.ones(2).npu(), pickled, x.new_empty(0)
            child = torch.multiprocessing.get_context("spawn").Process(target=receive, args=sent)
            child.start()
            del sent
            child.join()
            assert (child.exitcode, x.tolist()) == (0, [[0, 10], [3, 4]])
            assert torch.npu.memory_allocated() == allocated
            with pytest.raises(RuntimeError, match="share a storage without base format"):
                reductions.reduce_tensor(torch_npu.npu_format_cast(x.half(), 29))
    """
    run(write(tmp_path / "share.py", script), env={"NPU_SIM_DEVICES": "2"})


def test_the_sharded_scaler_steps_a_fused_optimizer_only_when_lenient(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    weight = nn.Parameter(npu([1], torch.float32))
    optimizer = torch.optim.Adam([weight], lr=0.5, fused=True)
    torch.distributed.init_process_group(
        "hccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        scaler = ShardedGradScaler()
        scaler.scale(weight.sum()).backward()
        with pytest.raises(TypeError, match="ShardedGradScaler cannot step a fused optimizer"):
            scaler.step(optimizer)
        with use_chip("Ascend950", strict=False):
            scaler.step(optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert weight.item() == pytest.approx(0.5)
