"""`torch.npu`, which is also `torch_npu.npu`. docs/drop_in.md lists what it provides."""

# ruff: noqa: F401

from torch_npu_sim._not_simulated import missing_attribute
from torch_npu_sim.npu.amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from torch_npu_sim.npu.determinism import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    set_deterministic_level,
)
from torch_npu_sim.npu.devices import (
    _lazy_call,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torch_npu_sim.npu.formats import config
from torch_npu_sim.npu.graphed_callables import make_graphed_callables
from torch_npu_sim.npu.graphs import (
    ExternalEvent,
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
)
from torch_npu_sim.npu.markers import mstx
from torch_npu_sim.npu.memory import (
    MemPool,
    NPUPluggableAllocator,
    caching_allocator_alloc,
    caching_allocator_delete,
    change_current_allocator,
    empty_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_empty_cache,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
    use_mem_pool,
)
from torch_npu_sim.npu.options import (
    CubeMathType,
    aclnn,
    are_compatible_impl_enabled,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
from torch_npu_sim.npu.random import (
    _generator,
    _get_rng_state_offset,
    _is_in_bad_fork,
    _set_rng_state_offset,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu_sim.npu.sharing import ipc_collect
from torch_npu_sim.npu.snapshots import memory_snapshot
from torch_npu_sim.npu.streams import (
    Event,
    Stream,
    StreamContext,
    SyncLaunchStream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu_sim.npu.tensor_types import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from torch_npu_sim.npu.tuning import (
    get_device_limit,
    get_stream_limit,
    get_task_queue_enable,
    reset_stream_limit,
    set_device_limit,
    set_op_timeout_ms,
    set_stream_limit,
    set_task_queue_enable,
)
from torch_npu_sim.npu.utils import clear_npu_overflow_flag, get_npu_overflow_flag

from . import _backends, amp, memory, random, streams, utils

_lazy_init = init  # Torch calls this.


def __getattr__(name: str) -> object:
    # Activation checkpointing saves the generators only if this is true.
    if name == "_initialized":
        return is_initialized()
    if name == "default_generators":
        return tuple(map(_generator, range(device_count())))
    raise missing_attribute(__name__, name)
