"""`npu-sim ops`: an op's records, in words."""

import difflib
import re

from npu_sim_tools import _native

Facts = list[tuple[str, list[str]]]

_PER_FAMILY = ("takes", "takes_in_place", "absent", "limit", "refuses", "check", "computes_on_cpu")

# How people write an op, before its own name.
_PREFIX = re.compile(r"^.*::|^(?:(?:torch|torch_npu|ops|aten|npu|nn|functional|F|Tensor)\.)+")

# Public functions that PyTorch turns into an op of another name.
_REACHES = {
    "batch_norm": "native_batch_norm",
    "cross_entropy": "_log_softmax nll_loss_forward",
    "dropout": "native_dropout",
    "group_norm": "native_group_norm",
    "layer_norm": "native_layer_norm",
    "linear": "addmm matmul",
    "log_softmax": "_log_softmax",
    "max_pool2d": "max_pool2d_with_indices",
    "max_pool3d": "max_pool3d_with_indices",
    "nll_loss": "nll_loss_forward",
    "softmax": "_softmax",
    "unique": "_unique2",
    **{f"conv{kind}{n}d": "convolution" for kind in ("", "_transpose") for n in (1, 2, 3)},
}


def _base(key: str) -> str:
    return key.rpartition("::")[2].partition(".")[0]


def _keys_for(typed: str, records: dict[str, Facts]) -> list[str]:
    name = re.sub(r"^(linalg|special|fft)\.", r"\1_", _PREFIX.sub("", typed.strip()))
    base, _, overload = name.partition(".")
    base = base if base.endswith("__") else base.removesuffix("_")
    bases = _REACHES.get(base, base).split()
    keys = [key for key in records if _base(key) in bases and not key.startswith(("npu_sim", "*"))]
    if not keys:
        near = difflib.get_close_matches(base, {_base(key) for key in records} | set(_REACHES))
        raise ValueError(
            f"no op named {typed!r} has a record. If it is built from other ops, look those up"
            + (f". Did you mean {' or '.join(near)}?" if near else "")
        )
    return [key for key in keys if key.partition(".")[2] == overload] or keys


def _route(facts: Facts, own: Facts, family: _native.Family, key: str) -> str:
    found = dict(facts)
    on_cpu = [words for fact, words in own if fact == "computes_on_cpu"]
    if "falls_back" in found:
        return "falls back to the CPU, with a warning"
    if [] in on_cpu:
        return "computes on the CPU, with a warning"
    has_jit = "no_jit" not in found and "::" not in key and family.jit_compile_default
    if "kernel" not in found and "::" not in key:
        return "is built from other ops"
    kernel = " ".join(["kernel", *found.get("kernel", [])[:1]])
    route = "refused, as the chip lacks it" if ("absent", []) in own else kernel
    if has_jit:
        route = f"JIT kernel, whose limits are unknown. With jit_compile=False: {route}"
    return route + "".join(f"; on the CPU if {' '.join(words)}" for words in on_cpu)


def _lines(key: str, facts: Facts, family: _native.Family) -> list[str]:
    own = [
        (fact, words[1:])
        for fact, words in facts
        if fact in _PER_FAMILY and {"all", family.name} & set(words[0].split(","))
    ]
    lines = [_route(facts, own, family, key)]
    for fact, words in own:
        if fact.startswith("takes"):
            arguments = ", ".join(each.partition("=")[0] for each in words[0].split(","))
            dtypes = [
                dtype
                for dtype in _native.dtypes_in(words[1])
                if (family.bf16 or dtype != "bf16") and (family.fp8 or not dtype.startswith("f8"))
            ]
            lines.append(f"{arguments}{' in place' * (fact != 'takes')}: {' '.join(dtypes)}")
        elif fact == "limit":
            lines.append(f"{words[0]} of {words[1]}: {words[2]} to {words[3]}")
        elif fact in ("refuses", "check"):
            lines.append(f"{'refuses' if fact == 'refuses' else 'checks'}: {' '.join(words)}")
    return lines


def describe(typed: str) -> str:
    """Raises ValueError if no record has that name."""
    records = _native.all_op_records()
    families = {chip.family.name: chip.family for chip in _native.all_chips()}
    text = []
    for key in _keys_for(typed, records):
        alike: dict[tuple[str, ...], list[str]] = {}
        for name, family in families.items():
            shown = "A5 (950)" if family.aclnn_only else name
            alike.setdefault(tuple(_lines(key, records[key], family)), []).append(shown)
        text.append(key)
        for (route, *details), names in alike.items():
            text += [f"  {', '.join(names)}: {route}", *(f"    {line}" for line in details)]
        if options := dict(records[key]).get("not_simulated"):
            text.append(f"  not simulated: {' '.join(options)}")
        source = dict(records[key]).get("source", ["torch_npu's registrations"])
        text.append(f"  source: {source[0]}")
    return "\n".join(text)


def npu_op_table() -> str:
    """torch_npu's own ops, in Markdown."""
    families = list(dict.fromkeys(chip.family.name for chip in _native.all_chips()))
    rows: dict[str, str] = {}
    for key, facts in _native.all_op_records().items():
        if not key.startswith(("npu::", "atb::")):
            continue
        found = dict(facts)
        absent = {name for fact, words in facts if fact == "absent" for name in words[0].split(",")}
        chips = ", ".join(name.replace("A5", "950") for name in families if name not in absent)
        options = ", ".join(f"`{option}`" for option in found.get("not_simulated", []))
        gradient = "No" if "no_gradient" in found else "Yes"
        name = _base(key)
        rows.setdefault(
            name, f"| `{name}` | {chips if absent else 'All'} | {gradient} | {options} |"
        )
    head = ["| Op | Chips | Gradient | Not simulated |", "|---|---|---|---|"]
    return "\n".join([*head, *(rows[name] for name in sorted(rows, key=lambda n: n.lstrip("_")))])
