"""Functions and modules whose forward and backward passes are replayed graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_npu_sim.npu.graphs import NPUGraph, Pool, graph, graph_pool_handle

Function = Callable[..., Any]


class _Graphed:
    def __init__(self, function: Function, samples: Sequence[Any], allow_unused: bool) -> None:
        self.function, self.samples, self.allow_unused = function, samples, allow_unused
        self.arguments = pytree.tree_leaves(samples)
        if not all(isinstance(argument, torch.Tensor) for argument in self.arguments):
            raise RuntimeError("sample_args for each callable must contain only Tensors.")
        self.parameters: list[torch.nn.Parameter] = []
        if isinstance(function, torch.nn.Module):
            if function._forward_hooks or function._forward_pre_hooks or function._backward_hooks:
                raise RuntimeError("Modules must not have hooks registered when they are passed.")
            if any(buffer.requires_grad for buffer in function.buffers()):
                raise RuntimeError("In a graphed module, only parameters may be trainable.")
            self.parameters += function.parameters()
        self.forward, self.backward = NPUGraph(), NPUGraph()

    def run_forward(self) -> None:
        self.outputs, self.structure = pytree.tree_flatten(self.function(*self.samples))

    def make_output_grads(self) -> None:
        self.output_grads = {
            i: torch.zeros_like(output)
            for i, output in enumerate(self.outputs)
            if output.requires_grad
        }

    def run_backward(self) -> None:
        inputs = [*self.arguments, *self.parameters]
        found: Sequence[torch.Tensor] = ()
        if self.output_grads:
            found = torch.autograd.grad(
                [self.outputs[i] for i in self.output_grads],
                [x for x in inputs if x.requires_grad],
                list(self.output_grads.values()),
                allow_unused=self.allow_unused,
            )
        grads = iter(found)
        self.input_grads = [next(grads, None) if x.requires_grad else None for x in inputs]

    def __call__(self, *arguments: Any) -> Any:
        outputs = _Replay.apply(self, *pytree.tree_leaves(arguments), *self.parameters)
        return pytree.tree_unflatten(outputs, self.structure)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graphed = graphed
        for fixed, given in zip(graphed.arguments, inputs, strict=False):
            if fixed.data_ptr() != given.data_ptr():
                fixed.copy_(given)
        graphed.forward.replay()
        return tuple(output.detach() for output in graphed.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for i, fixed in ctx.graphed.output_grads.items():
            fixed.copy_(grads[i])
        ctx.graphed.backward.replay()
        return None, *(None if grad is None else grad.detach() for grad in ctx.graphed.input_grads)


def _in_place_of(graphed: _Graphed) -> Function:
    module = graphed.function
    if not isinstance(module, torch.nn.Module):
        return graphed
    training, eager = module.training, module.forward
    module.forward = lambda *args: (graphed if module.training == training else eager)(*args)
    return module


def make_graphed_callables(
    callables: Function | tuple[Function, ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Function | tuple[Function, ...]:
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching. Please set "
            "`cache_enabled=False`."
        )
    if not isinstance(callables, tuple):
        options = num_warmup_iters, allow_unused_input, pool
        return make_graphed_callables((callables,), (sample_args,), *options)[0]  # type: ignore[index]
    each = [
        _Graphed(*pair, allow_unused_input) for pair in zip(callables, sample_args, strict=True)
    ]
    pool = pool or graph_pool_handle()
    for graphed in each:
        for _ in range(num_warmup_iters):
            graphed.run_forward()
            graphed.make_output_grads()
            graphed.run_backward()
        graphed.outputs = []  # Or their autograd nodes would tie the capture to this stream.
    for graphed in each:
        with graph(graphed.forward, pool):
            graphed.run_forward()
    for graphed in reversed(each):
        graphed.make_output_grads()
        with graph(graphed.backward, pool):
            graphed.run_backward()
        graphed.outputs = [output.detach() for output in graphed.outputs]
    return tuple(map(_in_place_of, each))
