"""The text of op_records.txt, read apart from the product's own parser."""

import torch

from support import ROOT

DTYPES = {
    "bool": torch.bool, "u8": torch.uint8, "i8": torch.int8, "i16": torch.int16,
    "i32": torch.int32, "i64": torch.int64, "f16": torch.float16, "bf16": torch.bfloat16,
    "f32": torch.float32, "f64": torch.float64, "c64": torch.complex64, "c128": torch.complex128,
    "u16": torch.uint16, "u32": torch.uint32, "u64": torch.uint64, "c32": torch.complex32,
    "f8e4m3fn": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2,
}  # fmt: skip
GROUPS = {
    "ints": "u8,i8,i16,i32,i64", "uints": "u16,u32,u64", "floats": "f16,bf16,f32",
    "complex": "c64,c128", "fp8": "f8e4m3fn,f8e5m2",
}  # fmt: skip


def lines_of(pattern):
    tables = sorted((ROOT / "csrc/chip").glob(pattern))
    lines = [line for table in tables for line in table.read_text().splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


RECORD_LINES = lines_of("op_records.txt") + lines_of("npu_records/*.txt")
RECORDS = {
    op: [fact.split() for fact in facts.split(";")]
    for op, facts in (line.split(": ", 1) for line in RECORD_LINES)
}


def dtypes_in(words):
    return {DTYPES[name] for word in words.split(",") for name in GROUPS.get(word, word).split(",")}


def facts_of(op):
    """Those of the most specific record for a functional overload."""
    name = op._schema.name.removeprefix("aten::").removesuffix("_" * op._schema.is_mutable)
    return RECORDS.get(f"{name}.{op._overloadname}", RECORDS.get(name, []))


def dtype_lists(facts, family):
    """Each argument's dtypes. Those that are judged once promoted are joined by +."""
    return {
        subject.partition("=")[0]: dtypes_in(words[2])
        for name, *words in facts
        if name == "takes" and {"all", family} & set(words[0].split(","))
        for subject in words[1].split(",")
    }
