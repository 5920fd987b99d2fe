"""Connects torch.compile to the device, without importing Dynamo or Inductor."""

import functools
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils._config_module import install_config_module

from torch_npu_sim._patches.on_import import on_import


def _adapt_dynamo(dynamo: ModuleType) -> None:
    from torch_npu_sim._compile import backends, tracing

    backends.register_backends()
    tracing.describe_device()


def _add_options(config: Any) -> None:
    from torch_npu_sim._compile import inductor_options

    install_config_module(inductor_options)
    config._config.update(inductor_options._config)  # type: ignore[attr-defined]


def _keep_device_graphs_from_inductor(module: Any) -> None:
    generate_code = module.compile_fx

    @functools.wraps(generate_code)
    def compile_fx(model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any) -> Any:
        from torch_npu_sim._compile.backends import run_op_by_op, uses_device

        if module.V.aot_compilation is True or not uses_device(model_, example_inputs_):
            return generate_code(model_, example_inputs_, *args, **kwargs)
        with module.config.patch(kwargs.get("config_patches") or {}):
            if module.config.enable_shape_handling:  # It pads the inputs, which may change results.
                raise NotImplementedError("enable_shape_handling is not simulated by torch_npu_sim")
        return run_op_by_op(model_, example_inputs_)

    module.compile_fx = compile_fx


class _RefusesCodegen(type):
    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        cls()

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "Generating code for the npu device, as AOTInductor does, is not simulated by "
            "torch_npu_sim: it would bypass the chip's rules. torch.compile works."
        )


class _NoCodegen(metaclass=_RefusesCodegen):
    """Stands in for each class that Inductor asks a device for."""


def _register_with_inductor(cpu_overrides: ModuleType) -> None:
    # Older versions look these up first, and would fail with a bare KeyError.
    cpu_overrides.register_device_op_overrides("npu", _NoCodegen)


def patch() -> None:
    for name in ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen"):
        setattr(torch.get_device_module("npu"), name, _NoCodegen)
    on_import("torch._inductor.codegen.cpu_device_op_overrides", _register_with_inductor)
    on_import("torch._inductor.config", _add_options)
    on_import("torch._inductor.compile_fx", _keep_device_graphs_from_inductor)
    on_import("torch._dynamo", _adapt_dynamo)
