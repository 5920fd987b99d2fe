"""Times whole programs and everyday calls, as time on the device over time on the plain CPU."""

import argparse
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import workloads
from timing import Work, describe_host, memory_kib, race

import torch_npu_sim

SMALL, LARGE = 64, 12_500_000 // 64 * 64  # Elements; the large size is 50 MB of float32.

STEPS: dict[str, Callable[[str], Work]] = {
    "add, 64 elements": functools.partial(workloads.add, size=SMALL),
    "add, 50 MB": functools.partial(workloads.add, size=LARGE),
    "tiny model step": workloads.tiny_model,
    "fp32 CNN step": workloads.cnn,
    "fp32 transformer step": workloads.transformer,
    "fp16 transformer step": functools.partial(workloads.transformer, amp=True),
    **{
        f"{name} decoding, batch {batch}": functools.partial(
            workloads.decoding, dtype=dtype, batch=batch
        )
        for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16))
        for batch in (1, 8)
    },
}


def over_cpu(make: Callable[[str], Work]) -> float:
    seconds = race({device: make(device) for device in ("cpu", "npu")}, rounds=15, seconds=0.02)
    return seconds["npu"] / seconds["cpu"]


def child(*arguments: str) -> object:
    """Runs one of this file's measurements in a fresh process."""
    command = [sys.executable, __file__, "--child", *arguments]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def stock_ratios() -> dict[str, float]:
    from torch.utils import cpp_extension

    source = str(Path(__file__).with_name("stock_fallback.cpp"))
    cpp_extension.load("stock_fallback", [source], ["-O2"], is_python_module=False)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # What any backend must write for itself stays ours.
    own = "empty|resize_|set_|as_strided|view|_reshape|unfold|_local_scalar|native_batch_norm$"
    for name in torch._C._dispatch_get_all_op_names():
        runs_on_cpu = has_kernel(name, "CPU") or name.startswith("aten::convolution")
        if name.startswith("aten::") and runs_on_cpu and not re.match(own, name[6:]):
            torch.ops.benchmark.use_stock_fallback(name)
    return {name: over_cpu(make) for name, make in STEPS.items()}


def peak_memory(name: str, device: str) -> int:
    work = STEPS[name](device)
    for _ in range(8):
        work()
    # getrusage would report the parent's peak, which survives exec.
    return memory_kib("VmHWM")


def steps() -> None:
    stock = child("stock_ratios")
    print(f"\n{'Over the plain CPU':28}   ours  stock fallback")
    for name, make in STEPS.items():
        print(f"{name:28} {over_cpu(make):6.2f} {stock[name]:8.2f}")


def memory() -> None:
    print("\nPeak host memory over the CPU run's")
    for name in ("add, 50 MB", "fp32 CNN step", "fp32 transformer step"):
        device, host = (child("peak_memory", name, each) for each in ("npu", "cpu"))
        print(f"{name:28} {device / host:6.2f}")


def rules() -> None:
    print(f"\n{'Over INF_NAN mode, untraced':28} saturation  traced")
    for name in (name for name in STEPS if name.endswith("step")):
        work = STEPS[name]("npu")
        best = {}
        for mode in ["plain", "saturation", "traced"] * 8:
            chip = torch_npu_sim.use_chip("Ascend910A" if mode == "saturation" else "Ascend950")
            with chip, torch_npu_sim.trace() if mode == "traced" else contextlib.nullcontext():
                seconds = race({mode: work}, rounds=1, seconds=0.02)[mode]
            best[mode] = min(seconds, best.get(mode, seconds))
        saturation, traced = (best[mode] / best["plain"] for mode in ("saturation", "traced"))
        print(f"{name:28} {saturation:8.2f} {traced:8.2f}")


def calls() -> None:
    print(f"\n{'Over the plain CPU':28}  small  large")
    for make in workloads.SIZED:
        small, large = (over_cpu(functools.partial(make, size=size)) for size in (SMALL, LARGE))
        print(f"{make.__name__:28} {small:6.2f} {large:6.2f}")


def collectives_rank(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("cpu:gloo,npu:hccl", f"file://{store}", rank=rank, world_size=2)
    for name, collective in {
        "all_reduce": lambda x, _: dist.all_reduce(x),
        "all_gather": lambda x, parts: dist.all_gather(parts, x),
    }.items():
        ratios = []
        for size, repeats in ((SMALL, 200), (LARGE, 2)):
            # Both ranks must make the same calls, so the counts are fixed.
            tensors = {d: [torch.zeros(size, device=d) for _ in range(3)] for d in ("cpu", "npu")}
            best = dict.fromkeys(tensors, float("inf"))
            for device in list(tensors) * 10:
                x, *parts = tensors[device]
                start = time.perf_counter()
                for _ in range(repeats):
                    collective(x, parts)
                best[device] = min(best[device], time.perf_counter() - start)
            ratios.append(best["npu"] / best["cpu"])
        if rank == 0:
            print(f"{name + ', two ranks':28} {ratios[0]:6.2f} {ratios[1]:6.2f}")
    dist.destroy_process_group()


def collectives() -> None:
    os.environ["NPU_SIM_DEVICES"] = "2"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(collectives_rank, (f"{folder}/store",), nprocs=2)


def startup() -> None:
    code = "import time, torch; t = time.time(); import torch_npu_sim; print(time.time() - t)"
    added = min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\nThe import adds {added * 1000:.0f} ms to torch's")


def main() -> None:
    suites = {
        suite.__name__: suite for suite in (steps, memory, rules, calls, collectives, startup)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.child:
        print(json.dumps(globals()[options.child[0]](*options.child[1:])))
        return
    print(describe_host())
    for name in options.suites:
        suites[name]()


if __name__ == "__main__":
    main()
