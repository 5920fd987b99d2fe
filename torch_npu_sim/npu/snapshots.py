"""Memory snapshots in torch_npu's format, made from a card's accounts.

The accounts have totals and no addresses, so each pool is one segment: a used block and a free one.
"""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

from torch_npu_sim.npu.devices import Device, device_count, init
from torch_npu_sim.npu.memory import memory_stats

__all__ = ["_dump_snapshot", "_record_memory_history", "_snapshot", "memory_snapshot"]

_DEFAULT_POOL = (0, 0)


def _segment(card: int, pool: str, address: int) -> dict[str, Any]:
    stats = memory_stats(card)
    reserved, used, requested = (
        stats.get(f"{name}_bytes.{pool}_pool.current", 0)
        for name in ("reserved", "allocated", "requested")
    )
    blocks = [
        {
            "state": "active_allocated",
            "address": address,
            "size": used,
            "requested_size": requested,
        },
        {"state": "inactive", "address": address + used, "size": reserved - used},
    ]
    return {
        "device": card,
        "address": address,
        "total_size": reserved,
        "allocated_size": used,
        "active_size": used,
        "requested_size": requested,
        "stream": 0,
        "segment_type": pool,
        "segment_pool_id": _DEFAULT_POOL,
        "is_expandable": False,
        "frames": [],
        "blocks": [{"requested_size": 0, "frames": []} | each for each in blocks if each["size"]],
    }


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """The segments of all cards. Their addresses count from 0 on each."""
    if mempool_id is not None and tuple(mempool_id) != _DEFAULT_POOL:
        return []
    segments = []
    for card in range(device_count()):
        small = _segment(card, "small", address=0)
        segments += [small, _segment(card, "large", address=small["total_size"])]
    return [segment for segment in segments if segment["total_size"]]


def _snapshot(device: Device = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(device_count())]}


def _dump_snapshot(
    filename: str | os.PathLike[str] = "dump_snapshot.pickle", augment_with_fx_traces: bool = False
) -> None:
    Path(filename).write_bytes(pickle.dumps(_snapshot()))


def _record_memory_history(
    enabled: str | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int | None = None,
    device: Device = None,
) -> None:
    """Only warns, since a program that asks for a history does not depend on it."""
    init()
    if enabled is not None:
        warnings.warn(
            "The history of allocations is not simulated by torch_npu_sim, so a snapshot has only "
            "totals. A profile with profile_memory=True records each allocation.",
            stacklevel=2,
        )
