"""The text of op_records.txt, read apart from the product's own parser."""

import torch

from support import ROOT

DTYPES = {
    "bool": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16,
    "i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16,
    "f32": torch.float32, "f64": torch.float64, "c64": torch.complex64, "c128": torch.complex128,
}  # fmt: skip


def lines_of(table):
    lines = (ROOT / "csrc/chip" / table).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


RECORD_LINES = lines_of("op_records.txt") + lines_of("npu_records.txt")
RECORDS = {
    op: [fact.split() for fact in facts.split(";")]
    for op, facts in (line.split(": ", 1) for line in RECORD_LINES)
}


def listed_dtypes(key, family):
    """None if the record has no list for the family."""
    for name, *words in RECORDS.get(key, ()):
        if name == "dtypes" and family in words[0].split(","):
            return {DTYPES[word] for word in words[1].split(",")}
    return None
