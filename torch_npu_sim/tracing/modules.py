"""Follows which nn.Module each thread is in, and counts steps."""

import collections
import threading
import weakref
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torch_npu_sim import _C

_NO_MODULE = -1


class _CallStack(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[int, int]] = [(0, _NO_MODULE)]  # id(module), number of its path


class ModuleTracker:
    """Numbers module paths for the C++ side. A step is one more call of the busiest root module."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.paths: list[str] = []
        self._on_step = on_step
        self._path_numbers: dict[str, int] = {}
        self._known: dict[int, tuple[int, weakref.ref[torch.nn.Module]]] = {}
        self._root_calls: collections.Counter[int] = collections.Counter()
        self._steps = 1
        self._stack = _CallStack()
        self._hooks = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        _C.set_current_module(_NO_MODULE)

    def path(self, number: int) -> str | None:
        return self.paths[number] if 0 <= number < len(self.paths) else None

    def _learn(self, module: torch.nn.Module, parent: str | None) -> None:
        prefix = f"{parent}.{type(module).__name__}" if parent else type(module).__name__
        for path, member in module.named_modules(prefix=prefix):
            key = id(member)
            if parent and key in self._known:
                continue
            if path not in self._path_numbers:
                self._path_numbers[path] = len(self.paths)
                self.paths.append(path)
            forget = weakref.ref(member, lambda _, key=key: self._known.pop(key, None))  # type: ignore[misc]
            self._known[key] = self._path_numbers[path], forget

    def _enter(self, module: torch.nn.Module, args: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        calls, key = self._stack.calls, id(module)
        if key not in self._known:
            self._learn(module, self.path(calls[-1][1]))
        number = self._known[key][0]
        if len(calls) == 1:
            self._root_calls[number] += 1
            if self._root_calls[number] > self._steps:
                self._steps += 1
                self._on_step()
        calls.append((key, number))
        _C.set_current_module(number)

    def _leave(self, module: torch.nn.Module, args: object, result: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        calls = self._stack.calls
        if calls[-1][0] == id(module):
            calls.pop()
            _C.set_current_module(calls[-1][1])
