"""torch_npu's switches for how an op runs. docs/ops.md says what each changes."""

import enum
import warnings

from torch_npu_sim import _C


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Hf32Switch:
    def __init__(self, option: str) -> None:
        self._option = option

    @property
    def allow_hf32(self) -> bool:
        return bool(getattr(_C.options(), self._option))

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        if not isinstance(allowed, bool):
            raise TypeError(f"allow_hf32 must be a bool, but got {type(allowed).__name__}")
        setattr(_C.options(), self._option, allowed)


class _MatmulSwitches(_Hf32Switch):
    @property
    def cube_math_type(self) -> CubeMathType | None:
        number = _C.options().cube_math_type
        return None if number is None else CubeMathType(number)

    @cube_math_type.setter
    def cube_math_type(self, chosen: CubeMathType) -> None:
        if not isinstance(chosen, CubeMathType):
            raise TypeError(f"cube_math_type should be one of Enum CubeMathType, not {chosen!r}")
        _C.options().cube_math_type = chosen.value


matmul = _MatmulSwitches("matmul_hf32")
conv = aclnn = _Hf32Switch("conv_hf32")

_CHOICES = {
    "ACL_PRECISION_MODE": ["allow_fp32_to_fp16", "must_keep_origin_dtype"],
    "ACL_OP_SELECT_IMPL_MODE": ["high_performance", "high_precision"],
    "ACL_AICORE_NUM": [str(cores) for cores in range(1, 33)],
    "ACL_OP_DEBUG_LEVEL": list("01234"),
    "ACL_OP_COMPILER_CACHE_MODE": ["disable", "enable", "force"],
}

_given: dict[str, str] = {}


def set_option(option: dict[str, object]) -> None:
    """Options that only tune a card's compiler or its speed are checked, and change nothing."""
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    for name, given in option.items():
        value = str(given)
        if value not in _CHOICES.get(name, [value]):
            raise ValueError(f"value of {name} should be in {_CHOICES[name]} but got {value}")
        match name:
            case "ACL_PRECISION_MODE":
                _C.options().fp32_to_fp16 = value == "allow_fp32_to_fp16"
            case "ALLOW_CONV_HF32":
                conv.allow_hf32 = value == "enable"
            case "ALLOW_MATMUL_HF32":
                matmul.allow_hf32 = value == "enable"
            case "CUBE_MATH_TYPE":
                matmul.cube_math_type = CubeMathType(int(value))
            case "ALLOW_INTERNAL_FORMAT":
                _C.allow_internal_formats(value == "enable")
            case "TORCH_NPU_USE_COMPATIBLE_IMPL":
                use_compatible_impl(value == "1")
            case "jitCompile":
                set_compile_mode(value == "enable")
        _given[name] = value


def get_option(name: str) -> bytes | None:
    """An option's value in the words of `set_option`, or None if it has none."""
    switches, words = _C.options(), {True: "enable", False: "disable", None: None}
    value = {
        "ALLOW_CONV_HF32": words[switches.conv_hf32],
        "ALLOW_MATMUL_HF32": words[switches.matmul_hf32],
        "CUBE_MATH_TYPE": switches.cube_math_type,
        "TORCH_NPU_USE_COMPATIBLE_IMPL": int(switches.compatible),
        "jitCompile": words[switches.jit_compile],
    }.get(name, _given.get(name))
    return None if value is None else str(value).encode()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    set_option({"MM_BMM_ND_ENABLE": "enable" if is_nd else "disable"})


def get_mm_bmm_format_nd() -> bool:
    return get_option("MM_BMM_ND_ENABLE") != b"disable"


def use_compatible_impl(is_enable: bool) -> None:
    _C.options().compatible = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return _C.options().compatible


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile and _C.rules().chip.family.aclnn_only:
        warnings.warn(
            "Current device only support jit_compile=False, the requested value True is invalid "
            "and has been reverted to False.",
            stacklevel=2,
        )
        jit_compile = False
    _C.options().jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not _C.uses_jit()
