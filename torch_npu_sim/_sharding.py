"""Runs torch_npu's fused ops on DTensors, split along the dimensions that torch_npu allows.

The op's main operand decides. Where its sharding is not allowed or not even, all are replicated.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_npu_sim import _compat

Arguments = dict[str, Any]
# Placements by an argument's name or a result's position. What is not listed is replicated.
Split = dict[str | int, Placement]
Rule = Callable[[Arguments, int], Split]


def _shard(dim: int, *names: str | int) -> Split:
    return dict.fromkeys(names, Shard(dim))


def _norm(args: Arguments, dim: int) -> Split:
    x = args["input" if "input" in args else "x1"]
    if dim >= x.dim() - args["gamma"].dim():
        return {}
    rows = _shard(dim, "input", "x1", "x2", "dy", "rstd", 0, 1, 2)
    return rows | {1: Partial()} if "dy" in args else rows


def _swiglu(args: Arguments, dim: int) -> Split:
    return (
        {} if dim == args["dim"] % args["input"].dim() else _shard(dim, "input", "grad_output", 0)
    )


def _rotary(args: Arguments, dim: int) -> Split:
    if dim == args["input"].dim() - 1:
        return {}
    split = _shard(dim, "input", "grad", 0)
    for position, name in ((1, "r1"), (2, "r2")):
        own = dim + args[name].dim() - args["input"].dim()
        is_broadcast = own < 0 or args[name].shape[own] == 1
        split |= {position: Partial()} if is_broadcast else _shard(own, name, position)
    return split


def _attention(args: Arguments, dim: int) -> Split:
    extras = ("pse", "padding_mask", "prefix", "actual_seq_qlen", "actual_seq_kvlen", "sink")
    if args["keep_prob"] < 1 or any(args[name] is not None for name in extras):
        return {}
    # Masks and statistics have the batch first and the heads second, whatever the layout.
    if (axis := "BN".find(args["input_layout"].upper()[dim : dim + 1] or "?")) < 0:
        return {}
    split = _shard(dim, "query", "key", "value", "dy", "attention_in", 0)
    split |= _shard(axis, "softmax_max", "softmax_sum") | _shard(
        dim if "dy" in args else axis, 1, 2
    )
    mask = args["atten_mask"]
    if mask is not None and mask.dim() == 4 and mask.shape[axis] > 1:
        split |= _shard(axis, "atten_mask")
    return split


_RULES: dict[str, tuple[str, Rule]] = {
    "npu_rms_norm": ("input", _norm),
    "npu_rms_norm_backward": ("input", _norm),
    "npu_add_rms_norm": ("x1", _norm),
    "npu_swiglu": ("input", _swiglu),
    "npu_swiglu_backward": ("input", _swiglu),
    "npu_rotary_mul": ("input", _rotary),
    "npu_rotary_mul_backward": ("input", _rotary),
    "npu_fusion_attention": ("query", _attention),
    "npu_fusion_attention_grad": ("query", _attention),
}


def _choose_splits(rule: Rule, args: Arguments, main: DTensor) -> list[Split]:
    """One for each dimension of the mesh."""
    shapes = {name: list(x.shape) for name, x in args.items() if isinstance(x, torch.Tensor)}
    splits = []
    for placement, ranks in zip(main.placements, main.device_mesh.shape, strict=True):
        split = rule(args, placement.dim) if type(placement) is Shard else {}
        cuts = [(shapes[x], how.dim) for x in shapes if isinstance(how := split.get(x), Shard)]
        if any(shape[dim] % ranks for shape, dim in cuts):
            split, cuts = {}, []
        for shape, dim in cuts:
            shape[dim] //= ranks
        splits.append(split)
    return splits


def _as_dtensors(op: Any, args: Arguments, allow_plain: bool) -> Arguments:
    mesh = next(x.device_mesh for x in args.values() if isinstance(x, DTensor))
    plain = [
        k for k, x in args.items() if isinstance(x, torch.Tensor) and not isinstance(x, DTensor)
    ]
    if plain and not (allow_plain or DTensor._op_dispatcher._allow_implicit_replication):
        raise RuntimeError(
            f"{op} got mixed torch.Tensor and DTensor. These are not DTensors: {plain}"
        )
    return args | {name: DTensor.from_local(args[name], mesh) for name in plain}


@torch.no_grad()
def _run(main: str, rule: Rule, op: Any, positional: tuple[Any, ...], keywords: Arguments) -> Any:
    args = {argument.name: argument.default_value for argument in op._schema.arguments}
    args |= dict(zip(args, positional, strict=False)) | keywords
    args = _as_dtensors(op, args, allow_plain=rule is _attention)
    mesh, splits = args[main].device_mesh, _choose_splits(rule, args, args[main])

    def placements(name: str | int) -> list[Placement]:
        return [split.get(name, Replicate()) for split in splits]

    local = {
        name: x.redistribute(mesh, placements(name)).to_local() if isinstance(x, DTensor) else x
        for name, x in args.items()
    }
    if rule is _attention and (heads := args["input_layout"].upper().find("N")) >= 0:
        local["head_num"] //= args["query"].shape[heads] // local["query"].shape[heads]

    def wrap(position: int, result: object) -> object:
        is_tensor = isinstance(result, torch.Tensor)
        return DTensor.from_local(result, mesh, placements(position)) if is_tensor else result  # type: ignore[arg-type]

    results = op(**local)
    if isinstance(results, tuple):
        return tuple(wrap(*each) for each in enumerate(results))
    return wrap(0, results)


def register_rules() -> None:
    if _compat.CANNOT_DETACH_DTENSORS:
        handlers = DTensor._op_dispatcher._custom_op_handlers
        handlers[torch.ops.aten.detach_.default] = lambda op_call, args, kwargs: args[0]
    for name, (main, rule) in _RULES.items():
        op = getattr(torch.ops.npu, name).default
        DTensor._op_dispatcher._custom_op_handlers[op] = functools.partial(_run, main, rule)
