BUILT_FOR_TORCH: str
MAX_CARDS: int

class Family:
    name: str
    has_saturation_mode: bool
    has_inf_nan_mode: bool
    saturates_fp32: bool
    bf16: bool
    fp8: bool
    foreach_default: bool
    jit_compile_default: bool
    aclnn_only: bool
    hf32_bits: int

class Chip:
    name: str
    soc_version: int
    family: Family
    cube_cores: int | None
    vector_cores: int | None
    l2_mib: int | None
    memory: int
    memory_is_assumed: bool

def all_chips() -> list[Chip]: ...
def all_op_records() -> dict[str, list[tuple[str, list[str]]]]: ...
def dtypes_in(words: str) -> list[str]: ...
def find_chip(typed: str | bytes, setting: str, /) -> Chip: ...
def parse_card_count(typed: str | bytes, setting: str, /) -> int: ...
def parse_memory(typed: str | bytes, setting: str, /) -> int: ...
