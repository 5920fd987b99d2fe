"""Long and large runs: memory must stay flat, and cost must grow no faster than the job."""

import random

import torch
import workloads
from timing import memory_kib, race

import torch_npu_sim


def resident_mib() -> int:
    return memory_kib("VmRSS") // 1024


def mixed_operations() -> None:
    rng, held, readings = random.Random(0), [None] * 64, []
    source = torch.ones(2**21, device="npu")
    operations = (torch.neg, torch.isnan, torch.clone, torch.Tensor.half, lambda x: x.clamp(0, 1))
    for done in range(1, 1_000_001):
        size = int(2 ** rng.uniform(0, 21))
        held[rng.randrange(len(held))] = rng.choice(operations)(source[:size])
        if done % 100_000 == 0:
            readings.append(resident_mib())
    print(f"Resident MiB after each 100,000 of a million mixed-size ops: {readings}")


def long_trace() -> None:
    step, readings = workloads.tiny_model("npu"), []
    with torch_npu_sim.trace():
        for done in range(1, 50_001):
            step()
            if done in (5_000, 50_000):
                readings.append(resident_mib())
    print(f"Resident MiB after 5,000 and 50,000 traced steps: {readings}")


def ten_times_the_batch() -> None:
    costs = []
    for batch in (8, 80):
        torch.npu.reset_peak_memory_stats()
        step = workloads.transformer("npu", amp=True, batch=batch)
        costs.append((race({"npu": step})["npu"], torch.npu.max_memory_allocated()))
    time, memory = (large / small for small, large in zip(*costs, strict=True))
    print(f"A ten times larger batch takes {time:.1f}x the time and {memory:.1f}x the memory")


if __name__ == "__main__":
    mixed_operations()
    long_trace()
    ten_times_the_batch()
