"""The options that torch_npu adds to Inductor's, with their defaults."""

from typing import Any

npu_backend: str = "default"
enable_shape_handling: bool = False
shape_handling_configs: list[Any] = []
shape_handling_dict: dict[str, Any] | None = None
