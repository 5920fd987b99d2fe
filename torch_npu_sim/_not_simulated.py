"""Errors for the parts of torch_npu that the simulator lacks."""

import sys
from typing import Any, NoReturn

_MESSAGE = "{} is not simulated by torch_npu_sim"


def missing_attribute(module: str, name: str) -> AttributeError:
    return AttributeError(_MESSAGE.format(f"{module}.{name}"))


def importable_only(name: str) -> type:
    """For a class or function that libraries always import, but use only on request."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(_MESSAGE.format(name))

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


def explain_missing_names(namespace: dict[str, Any]) -> None:
    """For the globals of each drop-in module that has no `__getattr__` of its own."""

    def refuse(name: str) -> object:
        raise missing_attribute(namespace["__name__"], name)

    namespace["__getattr__"] = refuse
    # `from module import name` drops that error, but asks the finder below if this is a package.
    namespace.setdefault("__path__", [])


class MissingModuleFinder:
    """Goes last on sys.meta_path, so it is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        # Only an import may fail: libraries probe with importlib.util.find_spec, and expect None.
        ours = name.startswith(("torch_npu.", "torch.npu."))
        if ours and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            # Without `name=`, for which `from package import module` would drop the message.
            raise ModuleNotFoundError(_MESSAGE.format(name))
