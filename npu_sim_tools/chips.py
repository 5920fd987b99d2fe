"""The capability table as text, and lists of chips as people type them."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from npu_sim_tools import _native

HEADINGS = ("Chip", "Id", "Family", "Modes", "Saturates", "bf16", "fp8", "Cores", "GiB", "L2 MiB")
FOOTNOTE = "Cores are cube/vector. * marks an assumed size, and ? an unknown figure."


class Choice(NamedTuple):
    chip: _native.Chip
    typed: str
    """Names the chip again; its own name may not, as Ascend910B is ambiguous."""


def parse_chips(values: Iterable[str], setting: str) -> list[Choice]:
    """Each value is a name or a comma-separated list. Raises ValueError for an unknown name."""
    names = [name.strip() for value in values for name in value.split(",") if name.strip()]
    choices = [Choice(_native.find_chip(os.fsencode(name), setting), name) for name in names]
    return list({choice.chip.name: choice for choice in choices}.values())


def default_chips() -> list[Choice]:
    named = parse_chips([os.environ.get("NPU_SIM_SOC", "")], "NPU_SIM_SOC")
    return named or parse_chips(["Ascend950"], "")


def _row(chip: _native.Chip) -> tuple[str, ...]:
    family = chip.family
    modes = ["INF_NAN"] * family.has_inf_nan_mode + ["saturation"] * family.has_saturation_mode
    saturated = ["fp16", *["bf16"] * family.bf16, *["fp32"] * family.saturates_fp32]
    return (
        chip.name,
        str(chip.soc_version),
        family.name,
        ", ".join(modes),
        " ".join(saturated) if family.has_saturation_mode else "-",
        "yes" if family.bf16 else "no",
        "yes" if family.fp8 else "no",
        "?" if chip.cube_cores is None else f"{chip.cube_cores}/{chip.vector_cores}",
        f"{chip.memory / 2**30:.3g}" + "*" * chip.memory_is_assumed,
        str(chip.l2_mib or "?"),
    )


def table(rows: list[tuple[str, ...]]) -> str:
    """An aligned Markdown table, which reads well in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
    return "\n".join(lines)


def capability_table() -> str:
    return table([HEADINGS, *map(_row, _native.all_chips())]) + f"\n\n{FOOTNOTE}"
