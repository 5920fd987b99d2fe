"""Runs a case in NumPy and ONNX Runtime, where they have the op and the dtype."""

import ml_dtypes
import numpy as np
import onnxruntime
import torch
from kernel_cases import OPS, Case
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnx_errors
from timing import Work


def as_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _onnx_model(case: Case, arrays: list[np.ndarray]) -> bytes:
    names = [f"x{i}" for i in range(len(arrays))]
    nodes, constants = [], []

    def constant(value: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(value, f"c{len(constants)}"))
        return constants[-1].name

    for number, spelling in enumerate(OPS[case.op].onnx):
        kind, _, detail = spelling.partition(":")
        inputs, attributes = list(names), {}
        if kind == "IsInf" and detail:
            attributes = {detail: 0}
        elif kind == "Clip":
            inputs += [b and constant(np.array(int(b), arrays[0].dtype)) for b in detail.split(",")]
        elif kind.startswith("Arg"):
            attributes = {"axis": case.dim or 0}
        elif case.dim is not None:
            inputs.append(constant(np.array(case.dim, np.int64).reshape(-1)))
        nodes.append(helper.make_node(kind, inputs, [f"y{number}"], **attributes))
    element = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
    inputs = [
        helper.make_tensor_value_info(n, element, a.shape)
        for n, a in zip(names, arrays, strict=True)
    ]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    graph = helper.make_graph(nodes, case.op, inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return model.SerializeToString()


def onnx_runtime(case: Case, arrays: list[np.ndarray]) -> Work | None:
    if not OPS[case.op].onnx or not all(array.flags.c_contiguous for array in arrays):
        return None  # It has no strided tensors.
    if case.op.startswith("arg") and case.dim is None:
        arrays = [arrays[0].reshape(-1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(_onnx_model(case, arrays), options)
    except (onnx_errors.NotImplemented, onnx_errors.InvalidGraph, onnx_errors.Fail):
        return None
    if case.dtype != torch.bfloat16:
        feed = {f"x{i}": array for i, array in enumerate(arrays)}
        return lambda: session.run(None, feed)
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    values = {f"x{i}": wrap(a.view(np.uint16), TensorProto.BFLOAT16) for i, a in enumerate(arrays)}
    return lambda: session.run_with_ort_values(None, values)
