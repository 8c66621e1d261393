"""Functions that stand in for those of PyTorch's which have no hook, while a run is attached.

Each tells of its call, and passes that on unchanged.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

Tell = Callable[..., None]
Undo = Callable[[], object]


def passed_over(function: Any, with_its_calls: bool = False) -> Any:
    """`torch.compile` leaves this function alone. It still compiles those that it calls, unless
    they are passed over too. The wrapper of `torch.compiler.disable` would cost each step more."""
    dynamo = sys.modules["torch"]._C._dynamo.eval_frame
    skip, default = dynamo._FrameAction.SKIP, dynamo._FrameAction.DEFAULT
    strategy = dynamo._FrameExecStrategy(skip, skip if with_its_calls else default)
    dynamo.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # Or it would be traced as a part of its caller.
    return function


def for_backward(tell: Tell, cleared: list[Any]) -> Undo:
    """`cleared` may hold parameters. If none has a gradient, the next pass begins untold."""
    torch = sys.modules["torch"]
    original, running_pass = torch.autograd.backward, torch._C._current_graph_task_id

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if running_pass() != -1:  # A checkpointed block, within a pass.
            return original(tensors, *args, **kwargs)
        witnesses, cleared[:] = cleared[:], ()
        is_news = not witnesses
        for each in witnesses:
            is_news |= each.grad is not None
        if is_news:
            tell("backward_begins")
        result = original(tensors, *args, **kwargs)
        seed = args[0] if args else kwargs.get("grad_tensors")
        tell("backward_ended", tensors if seed is None else None)
        return result

    return _placed(torch.autograd, "backward", passed_over(backward))


def for_scaler(tell: Tell) -> Undo:
    scaler = sys.modules["torch"].amp.GradScaler
    original = scaler.step

    @functools.wraps(original)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        tell("scaled_step_begins", self, optimizer)
        result = original(self, optimizer, *args, **kwargs)
        tell("scaled_step_ended")
        return result

    return _placed(scaler, "step", passed_over(step))


def for_clipping(tell: Tell) -> list[Undo]:
    """`clip_grad_norm_` looks its second half up at each call, however it was imported itself."""
    torch = sys.modules["torch"]
    original = torch.nn.utils.clip_grads_with_norm_

    @functools.wraps(original)
    def clip(parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # A call out of the graph would break it.
            parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            tell("clipping", parameters, max_norm, total_norm)
        return original(parameters, max_norm, total_norm, *args, **kwargs)

    return [
        _placed(torch.nn.utils, "clip_grads_with_norm_", clip),
        _placed(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", clip),
    ]


def _placed(holder: Any, name: str, stand_in: Any) -> Undo:
    original = getattr(holder, name)
    setattr(holder, name, stand_in)

    def undo() -> None:
        if getattr(holder, name) is stand_in:  # Or else someone has wrapped it in turn.
            setattr(holder, name, original)

    return undo
