"""Races the native kernels against PyTorch CPU, NumPy and ONNX Runtime, all called from Python."""

import argparse
import dataclasses
import functools
import math
import random
import re
import statistics
import warnings
from collections.abc import Callable

import peers
import torch
from kernel_cases import FLOATS, OPS, Case, standard_cases, varied_cases
from timing import Work, describe_host, geometric_mean, race

import torch_npu_sim

LARGE = 50_000
BEYOND_CACHE_BYTES = 120_000_000
PROBE_BYTES = 2**28


@dataclasses.dataclass
class Result:
    case: Case
    seconds: dict[str, float]
    traffic: int
    bandwidth: float

    @property
    def over_cpu(self) -> float:
        return self.seconds["cpu"] / self.seconds["npu"]

    @property
    def over_fastest(self) -> float:
        return min(s for name, s in self.seconds.items() if name != "npu") / self.seconds["npu"]

    def __str__(self) -> str:
        times = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in self.seconds.items())
        return f"{self.case} (us: {times})"


def as_tuple(result: object) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def backward_of(work: Callable[[], object], inputs: list[torch.Tensor]) -> Work:
    for tensor in inputs:
        tensor.requires_grad_()
    outputs = [output for output in as_tuple(work()) if output.requires_grad]
    grads = list(map(torch.ones_like, outputs))
    return lambda: torch.autograd.grad(outputs, inputs, grads, retain_graph=True)


def measure(case: Case, with_peers: bool, backward: bool = False) -> Result:
    op, dim = OPS[case.op], [case.dim] * bool(OPS[case.op].reduces)
    chip = torch_npu_sim.use_chip("310B1" if case.saturate else "950", strict=False)
    with chip:
        inputs = {device: case.make_inputs(device) for device in ("npu", "cpu")}
        rivals = {device: functools.partial(op.torch, *x, *dim) for device, x in inputs.items()}
        traffic = sum(tensor.nbytes for tensor in [*inputs["cpu"], *as_tuple(rivals["npu"]())])
        if backward:
            rivals = {device: backward_of(rivals[device], inputs[device]) for device in rivals}
        elif with_peers:
            arrays = list(map(peers.as_array, inputs["cpu"]))
            rivals["numpy"] = functools.partial(op.numpy, *arrays, *dim)
            if session := peers.onnx_runtime(case, arrays):
                rivals["onnx"] = session
        if traffic >= BEYOND_CACHE_BYTES and not backward:
            # Measured beside each case, since a shared host's bandwidth drifts.
            rivals["probe"] = bandwidth_probes()["read" if op.reduces else "copy"]
        seconds = race(rivals)
        bandwidth = PROBE_BYTES / seconds.pop("probe", math.inf)
        if seconds["npu"] > 1.05 * seconds["cpu"]:  # Too close to call from a few rounds.
            again = race({device: rivals[device] for device in inputs}, rounds=25)
            seconds.update({name: min(seconds[name], time) for name, time in again.items()})
    return Result(case, seconds, traffic, bandwidth)


@functools.cache
def bandwidth_probes() -> dict[str, Work]:
    """PyTorch CPU reading 256 MiB, and copying half as much."""
    memory = torch.ones(PROBE_BYTES // 4)
    return {"read": memory.max, "copy": functools.partial(torch.Tensor.copy_, *memory.chunk(2))}


def list_worst(
    title: str, results: list[Result], score: Callable[[Result], float], count: int
) -> None:
    print(f"\n{title}")
    for result in sorted(results, key=score)[:count]:
        print(f"  {score(result):5.2f}  {result}")


def summarise(title: str, results: list[Result], worst: int) -> None:
    large = [r for r in results if r.case.size >= LARGE and r.case.dtype in FLOATS]
    fp32 = [r for r in large if r.case.dtype == torch.float32]
    print(
        f"\n== {title}: {len(results)} cases, {len(large)} of them floats from {LARGE} elements up"
    )
    print(f"Over the fastest peer: {geometric_mean(r.over_fastest for r in large):.2f}x")
    print(f"  in fp32 alone:       {geometric_mean(r.over_fastest for r in fp32):.2f}x")
    computing = [r for r in large if r.case.op != "unbind"]
    print(f"  without unbind:      {geometric_mean(r.over_fastest for r in computing):.2f}x")
    print(f"Over PyTorch CPU:      {geometric_mean(r.over_cpu for r in large):.2f}x")
    print(f"Slower than it by over 10%, at any size: {sum(r.over_cpu < 1 / 1.1 for r in results)}")
    list_worst("Worst against PyTorch CPU", results, lambda r: r.over_cpu, worst)
    list_worst("Worst against the fastest peer", large, lambda r: r.over_fastest, worst)


def summarise_bandwidth(results: list[Result], worst: int) -> None:
    beyond = [r for r in results if r.bandwidth and r.case.op != "unbind"]
    if not beyond:
        return

    def share(result: Result) -> float:
        return result.traffic / result.seconds["npu"] / result.bandwidth

    print(f"\n== Beyond the cache: {len(beyond)} cases")
    print(
        f"Median memory bandwidth: {statistics.median(r.bandwidth for r in beyond) / 1e9:.0f} GB/s"
    )
    print(f"Median share of it: {statistics.median(map(share, beyond)):.2f}")
    list_worst("Lowest shares", beyond, share, worst)


def draw_chart(results: list[Result], file: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(9, 3.6), layout="constrained")
    for offset, dtype in enumerate(FLOATS):
        large = [r for r in results if r.case.dtype == dtype and r.case.size >= LARGE]
        means = [geometric_mean(r.over_fastest for r in large if r.case.op == op) for op in OPS]
        places = [i + (offset - 1) * 0.27 for i in range(len(OPS))]
        axes.bar(places, means, 0.27, label=str(dtype).removeprefix("torch."))
    axes.set_xticks(range(len(OPS)), OPS, rotation=45, ha="right")
    axes.set(yscale="log", ylabel="speed over the fastest peer")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(ncols=3)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--suites", nargs="+", default=["standard", "varied", "backward"])
    parser.add_argument("--varied", type=int, default=3000, help="how many varied cases to draw")
    parser.add_argument("--match", default="", help="only cases whose description has this regex")
    parser.add_argument("--cpu-only", action="store_true", help="no NumPy or ONNX Runtime")
    parser.add_argument("--worst", type=int, default=5, help="how many cases to list")
    parser.add_argument("--chart", help="a picture file for the standard suite's results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"Seed {options.seed}; {describe_host()}")

    def run(cases: object, backward: bool = False) -> list[Result]:
        chosen = (case for case in cases if re.search(options.match, str(case)))
        return [measure(case, not options.cpu_only, backward) for case in chosen]

    if "standard" in options.suites:
        results = run(standard_cases(random.Random(options.seed)))
        summarise("Standard", results, options.worst)
        summarise_bandwidth(results, options.worst)
        if options.chart:
            draw_chart(results, options.chart)
    if "varied" in options.suites:
        summarise(
            "Varied", run(varied_cases(random.Random(options.seed), options.varied)), options.worst
        )
    if "backward" in options.suites:
        cases = [
            c
            for c in standard_cases(random.Random(options.seed))
            if not c.op.startswith(("is", "arg"))
        ]
        for title, low, high in (("Backward, large", 10**6, 10**7), ("Backward, small", 0, 10**5)):
            results = run((c for c in cases if low <= c.size < high), backward=True)
            print(f"\n== {title}: {geometric_mean(r.over_cpu for r in results):.2f}x PyTorch CPU")
            list_worst("Worst", results, lambda r: r.over_cpu, options.worst)


if __name__ == "__main__":
    main()
