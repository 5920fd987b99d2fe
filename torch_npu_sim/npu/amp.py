"""Autocast and loss scaling, with torch_npu's arguments and behaviour."""

import functools
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import OptState

from torch_npu_sim import _C
from torch_npu_sim.npu.devices import is_available, is_bf16_supported

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")
is_autocast_enabled = functools.partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = functools.partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = functools.partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = functools.partial(torch.set_autocast_dtype, "npu")


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, *[torch.bfloat16] * is_bf16_supported(), torch.float32]


def amp_definitely_not_available() -> bool:
    return not is_available()


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


def check_takes_scaler(optimizer: torch.optim.Optimizer, step: Any, scaler: str) -> None:
    """torch_npu's scalers know only the old way of handing themselves to a fused optimizer."""
    if not (getattr(optimizer, "_step_supports_amp_scaling", False) and _C.rules().strict):
        return
    try:
        inspect.signature(step).bind_partial(grad_scaler=None)
    except TypeError:
        raise TypeError(
            f"{type(optimizer).__name__}.step() got an unexpected keyword argument 'grad_scaler'\n"
            f"As on a card, {scaler} cannot step a fused optimizer. Pass fused=False, which is "
            'optim="adamw_torch" in transformers. Without FSDP, torch.amp.GradScaler("npu") works.'
        ) from None


class GradScaler(torch.amp.GradScaler):
    """A loss scaler that also works in saturation mode, where gradients never look infinite.

    An overflow that one optimizer finds holds for all until `update()`, and in saturation mode for
    all ranks. With `dynamic=False` the scale is fixed and no step is checked or skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and amp_definitely_not_available():
            message = "torch_npu.amp.GradScaler is enabled, but NPU is not available. Disabling."
            warnings.warn(message, stacklevel=2)
            enabled = False
        if enabled and growth_factor <= 1:
            raise ValueError("The growth factor must be > 1.0.")
        if enabled and backoff_factor >= 1:
            raise ValueError("The backoff factor must be < 1.0.")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._distributed: bool | None = None
        self._cards: set[int] = set()
        self._has_scaled = False
        self._overflowed = False

    @staticmethod
    def get_npu_overflow_flag() -> bool:
        status = torch.ops.npu.npu_get_float_status(torch.zeros(8, device="npu"))
        return bool(status.cpu()[0])

    @staticmethod
    def clear_npu_overflow_flag() -> None:
        torch.ops.npu.npu_clear_float_status(torch.zeros(8, device="npu"))

    def _uses_flag(self) -> bool:
        return self._dynamic and _C.rules().saturate

    def _take_flags(self) -> bool:
        return any([_C.take_overflow_flag(card) for card in self._cards])  # noqa: C419 (clears all)

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if not isinstance(outputs, torch.Tensor):
            if not isinstance(outputs, Iterable):
                raise ValueError("outputs must be a Tensor or an iterable of Tensors")
            scaled = map(self.scale, outputs)
            return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled
        if outputs.device.type != "npu":
            raise ValueError(f"outputs must be NPU tensors, but got one on {outputs.device}")
        if self._distributed is None:
            self._distributed = dist.is_available() and dist.is_initialized()
        self._cards.add(outputs.device.index)
        if not self._has_scaled and self._uses_flag():
            self._take_flags()  # A smaller scale cannot cure an overflow in the forward pass.
        self._has_scaled = True
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Inverts the scale in float32, where the base class asks the device for float64."""
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("unscale_")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is not OptState.READY:
            super().unscale_(optimizer)  # Raises torch's error for this stage.
        inverse = scale.cpu().reciprocal().to(scale.device)
        found = self._unscale_grads_(optimizer, inverse, torch.zeros_like(scale), allow_fp16=False)
        state.update(found_inf_per_device=found, stage=OptState.UNSCALED)

    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool,
    ) -> dict[torch.device, torch.Tensor]:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        grads = [p.grad for p in parameters if p.grad is not None]
        if not allow_fp16 and any(grad.dtype == torch.float16 for grad in grads):
            raise TypeError("Attempting to unscale FP16 gradients.")
        if not self._dynamic:
            if grads:
                with torch.no_grad():
                    torch._foreach_mul_(grads, inv_scale.item())
            return {found_inf.device: found_inf}

        if self._uses_flag():
            self._cards.update(grad.device.index for grad in grads)
            found_inf.fill_(self._take_flags())
            if self._distributed:
                dist.all_reduce(found_inf)
            self._overflowed |= bool(found_inf)
        if not (self._overflowed and self._uses_flag()):
            found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
            self._overflowed |= any(found.values())
        for state in self._per_optimizer_states.values():
            for earlier in state["found_inf_per_device"].values():
                earlier.fill_(self._overflowed)
        return {found_inf.device: found_inf.fill_(self._overflowed)}

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if self._enabled:
            check_takes_scaler(optimizer, optimizer.step, "torch.npu.amp.GradScaler")
        result = super().step(optimizer, *args, **kwargs)
        if self._overflowed:
            print("Gradient overflow. Skipping step")
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        before = self.get_scale()
        super().update(float(before) if new_scale is None and not self._dynamic else new_scale)
        if new_scale is None and (after := self.get_scale()) != before:
            change = "reducing" if after < before else "increasing"
            print(f"Loss scaler {change} loss scale to {after}")
        self._has_scaled = self._overflowed = False

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict.get("dynamic", self._dynamic)  # A stock scaler saves none.
