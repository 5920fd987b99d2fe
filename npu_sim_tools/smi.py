"""`npu-smi`, as far as it lists the simulated cards.

It must give no chip map, process table, topology or PCI address. From those, vllm-ascend would
re-pin the host's processes and interrupts, and stop irqbalance.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from npu_sim_tools import _native, cann, chips

_NOTICE = "These cards are simulated by torch_npu_sim."
_QUERIES = "`info`, `info -l` and `info -t board -i CARD`"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"this query is not simulated by torch_npu_sim, which answers {_QUERIES}")


def _setting(name: str) -> bytes:
    return os.fsencode(os.environ.get(name, "").strip())


def _card_count() -> int:
    """All that the machine has, visible or not."""
    if typed := _setting("NPU_SIM_DEVICES"):
        return _native.parse_card_count(typed, "NPU_SIM_DEVICES")
    named = [
        int(card) for card in _setting("ASCEND_RT_VISIBLE_DEVICES").split(b",") if card.isdigit()
    ]
    return 1 + max((card for card in named if card < _native.MAX_CARDS), default=0)


def _fields(*fields: tuple[str, object]) -> str:
    return "\n".join(f"\t{name:<31}: {value}" for name, value in fields)


def _overview(chip: _native.Chip, count: int) -> str:
    typed = _setting("NPU_SIM_MEMORY")
    memory = _native.parse_memory(typed, "NPU_SIM_MEMORY") if typed else chip.memory
    rows = [(str(card), chip.name, f"{memory / 2**20:.10g}") for card in range(count)]
    return chips.table([("NPU", "Name", "Capacity (MiB)"), *rows])


def _listing(count: int) -> str:
    cards = (_fields(("NPU ID", card), ("Chip Count", 1)) for card in range(count))
    return "\n\n".join([_fields(("Total Count", count)), *cards])


def _board(chip: _native.Chip, count: int, card: int) -> str:
    if not 0 <= card < count:
        raise ValueError(
            f"there is no card {card}: the simulated cards are {list(range(count))}. "
            "NPU_SIM_DEVICES sets their number."
        )
    # Readers join these two fields to get the chip's name back.
    series, _, model = chip.name.partition("_")
    name = [("Chip Name", series), ("NPU Name", model)]
    if not model:
        name = [("Chip Type", "Ascend"), ("Chip Name", series.removeprefix("Ascend"))]
    return _fields(("NPU ID", card), *name, ("Software Version", cann.DRIVER_VERSION))


def _answer(arguments: Sequence[str] | None) -> str:
    parser = _Parser(prog="npu-smi", description=f"{_NOTICE} The queries are {_QUERIES}.")
    parser.add_argument("command", choices=["info"])
    query = parser.add_mutually_exclusive_group()
    query.add_argument("-l", dest="listing", action="store_true", help="count and number the cards")
    query.add_argument("-t", dest="type", choices=["board"], help="describe one card")
    parser.add_argument("-i", dest="card", type=int, help="the card for -t")
    parser.add_argument("-c", dest="chip", choices=["0"], help="its one chip")
    options = parser.parse_args(arguments)
    if (options.type is None) != (options.card is None):
        parser.error("-t and -i go together")

    chip, count = chips.default_chips()[0].chip, _card_count()
    if options.type:
        return _board(chip, count, options.card)
    return _listing(count) if options.listing else _overview(chip, count)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        print(f"{_NOTICE}\n\n{_answer(arguments)}")
    except ValueError as error:
        sys.exit(f"npu-smi: {error}")


if __name__ == "__main__":
    main()
