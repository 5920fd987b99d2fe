"""Every name in op_records.txt means something, and torch_npu's ops have the vendor's schemas."""

import re

import pytest
import torch

from support import needs_torch
from support.records import RECORD_LINES, RECORDS, dtypes_in, lines_of

FAMILIES = {"all", "910", "310P", "310B", "A2", "A3", "A5"}
DROPPED = {"cholesky"}  # By a torch newer than the vendor's.
ALL_OPS = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]

# The positions of the words that name an argument.
ARGUMENTS = dict.fromkeys(
    "selectors on_host reads overwrites updates updates_if computes_if skips_if addend".split(),  # noqa: SIM905
    slice(None),
) | {"no_dropout": slice(1), "limit": slice(2, 3), "cube": slice(1, None), "casts": slice(2, None)}
PER_FAMILY = ("takes", "takes_in_place", "absent", "limit", "refuses", "check", "computes_on_cpu")


def schemas_of(key):
    base, _, overload = key.partition(".")
    pattern = re.escape(base).replace(r"\*", ".*") + "_?"
    found = []
    for name, _, own in (op.partition(".") for op in ALL_OPS):
        if re.fullmatch(pattern, name) and overload in ("", own or "default"):
            found.append(torch._C._get_schema(name if "::" in name else f"aten::{name}", own))
    return found


def test_no_op_has_two_records():
    assert len(RECORDS) == len(RECORD_LINES)


@needs_torch("2.13")  # An older one lacks some of the ops.
def test_every_op_and_argument_exists():
    for key, facts in RECORDS.items():
        schemas = schemas_of(key)
        if key in DROPPED and not schemas:
            continue
        assert schemas, key
        names = [{argument.name for argument in schema.arguments} for schema in schemas]
        anywhere = set().union(*names, ({r.name for s in schemas for r in s.returns}))
        for fact, *words in facts:
            named = set(words[ARGUMENTS.get(fact, slice(0))])
            assert named <= (anywhere if key == "*" else set.intersection(*names)), (key, fact)
            if fact == "keeps_wide":
                assert set(words) <= anywhere | {"result0", "result1", "result2"}, key
            if fact == "not_simulated":
                assert {word.partition("=")[0] for word in words} <= anywhere, key
            if fact in PER_FAMILY:
                assert set(words[0].split(",")) <= FAMILIES, key
            if fact.startswith("takes"):
                assert set(re.split("[,+]", re.sub(r"=\w+", "", words[1]))) <= anywhere, key
            if fact in ("takes", "takes_in_place", "widens"):
                assert dtypes_in(words[-1]), key
            if fact == "own_gradient":
                assert all(hasattr(torch._C._functions, node) for node in words), key
            if fact == "backward":
                (backward,) = schemas_of(f"npu::{words[0]}")
                renames = dict(word.split("=") for word in words[1:])
                assert set(renames) <= {argument.name for argument in backward.arguments}, key
                results = {f"result{i}" for i in range(len(schemas[0].returns))}
                assert set(renames.values()) <= {"grad"} | results | names[0], key


def test_every_dtype_list_has_a_source():
    for key, facts in RECORDS.items():
        names = {fact[0] for fact in facts}
        assert "takes" not in names or "source" in names, key


def test_defined_ops_have_the_tables_schemas():
    table = {str(torch._C.parse_schema(line)) for line in lines_of("npu_schemas.txt")}
    defined = {str(schema) for schema in schemas_of("npu::*") + schemas_of("atb::*")}
    assert len(defined) >= 20
    assert defined <= table


@pytest.mark.parametrize(
    ("op", "arguments", "results"),
    [
        ("npu_rms_norm_backward", "dy input gamma rstd", 2),
        ("npu_swiglu_backward", "grad_output input dim", 1),
        ("npu_geglu_grad", "grad_output input gelu dim approximate activate_left", 1),
        ("npu_rotary_mul_backward", "grad input r1 r2 rotary_mode", 3),
    ],
)
def test_backward_ops_are_the_vendors(op, arguments, results):
    """As torch_npu 2.13.0 registers them."""
    schema = getattr(torch.ops.npu, op).default._schema
    assert [argument.name for argument in schema.arguments] == arguments.split()
    assert [str(result.type) for result in schema.returns] == ["Tensor"] * results
