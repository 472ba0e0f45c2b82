"""Runs a compiled module on whole copies of its sharded parameters.

The compiler cannot trace a tensor without memory. So for the length of a call, plain tensors take
the parameters' places in the module, and pass their gradients on to them. Autograd saves only which
weight it needs, and backward gathers that again. Any other use still goes through the dispatcher.

That is done only for a module that is compiled as one graph, by a backend that reports its writes.
Eager code could do anything to a stand-in, and nothing would pass that on to the parameter.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.purpose import purpose
from shardkeep.torch._stage3.copies import Copies
from shardkeep.torch._stage3.parameter import is_plain_parameter, source_of

_ALWAYS_AFFORDABLE = 2**28  # A module of so many bytes may be whole, whatever its share.
_BACKENDS = ("inductor", "aot_eager")
_STANCES = ("default", "fail_on_recompile")  # Under any other, the module may run eagerly.
_prepared: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def name_of_compiled(module: nn.Module) -> str | None:
    """Returns the attribute that `torch.compile(module)` or `module.compile()` has set."""
    if isinstance(module, _internals.CompiledModule):
        return "forward"
    return _internals.COMPILED_CALL if vars(module).get(_internals.COMPILED_CALL) else None


def bind_compiled_modules(model: nn.Module) -> None:
    """Applies to the model's compiled modules, and to all that are compiled from now on."""
    patch("torch.nn:Module.compile", _compile)
    patch(_internals.SET_UP_COMPILED, _compile)
    for module in model.modules():
        if module not in _prepared:
            _prepare(module)


def _compile(stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> None:
    stock(module, *args, **kwargs)
    _prepare(module)


def _prepare(module: nn.Module) -> None:
    if (name := name_of_compiled(module)) is None:
        return
    _prepared.add(module)
    if _internals.backend_of_full_graph(vars(module)[name]) in _BACKENDS:
        vars(module)[name] = _Binding(module, vars(module)[name])


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Sequence[torch.Tensor], *parameters: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        stand_ins = tuple(values.data for values in copies)
        pairs = zip(stand_ins, parameters, strict=True)
        ctx.mark_non_differentiable(*(own for own, p in pairs if not p.requires_grad))
        return stand_ins

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *gradients


class _Saved:
    """Is what autograd keeps for backward. Hooks turn PyTorch's own check of the version off."""

    def __init__(self, tensor: torch.Tensor, parameter: Any) -> None:
        """`parameter` is the one whose copy the tensor is a view of, or None."""
        self._watched: Any = tensor.detach() if parameter is None else parameter
        self._version = _internals.version_of(self._watched)
        self._geometry = None
        if parameter is not None:
            self._geometry = tensor.shape, tensor.stride(), tensor.storage_offset()

    def unpack(self) -> Any:
        if _internals.version_of(self._watched) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation. It has the shape {list(self._watched.shape)}."
            )
        if self._geometry is None:
            return self._watched
        source = source_of(self._watched)
        with source.copies.lock:
            return source.copies.borrow(source.index, purpose()).as_strided(*self._geometry)


class _Binding:
    """Takes the place of a module's compiled callable. A copy of the module has neither."""

    def __init__(self, module: nn.Module, compiled: Callable[..., Any]) -> None:
        self._module, self._compiled = module, compiled
        self._lock = threading.RLock()  # Another thread must not find this one's stand-ins.
        self._is_sharded = False  # Any other module needs no lock.
        self.__wrapped__ = compiled  # Libraries read the signature of `forward`.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The module may be part of a larger compiled region.
        if torch.compiler.is_compiling() or _internals.compiler_stance() not in _STANCES:
            return self._compiled(*args, **kwargs)
        if not self._is_sharded and self._places():
            self._is_sharded = True
        with self._lock if self._is_sharded else contextlib.nullcontext(), self._bound():
            return self._compiled(*args, **kwargs)

    def _places(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Returns where the parameters stand, or nothing if they are too much of their model."""
        members = (_internals.members_of(module)[0] for module in self._module.modules())
        places = [(own, k, p) for own in members for k, p in own.items() if is_plain_parameter(p)]
        sources = {id(p): source_of(p) for _, _, p in places}.values()
        if len(models := {source.copies for source in sources}) != 1:
            return []
        copies = models.pop()
        size = sum(copies.sizes[source.index] for source in sources)
        fits = size <= max(copies.total_size // 2, _ALWAYS_AFFORDABLE) and size < copies.total_size
        return places if fits else []

    @contextlib.contextmanager
    def _bound(self) -> Iterator[None]:
        if not (places := self._places()):
            yield
            return
        parameters = list({id(p): p for _, _, p in places}.values())
        copies = source_of(parameters[0]).copies
        stand_ins, whole = _stand_ins_for(copies, parameters)
        try:
            for members, name, parameter in places:
                members[name] = stand_ins[id(parameter)]
            with _saving(parameters, stand_ins):
                yield
        finally:
            for members, name, parameter in places:
                if members.get(name) is stand_ins[id(parameter)]:
                    members[name] = parameter
            for parameter, values in zip(parameters, whole, strict=True):
                _pass_on_changes(stand_ins[id(parameter)], values, parameter)


def _stand_ins_for(
    copies: Copies, parameters: Sequence[Any]
) -> tuple[dict[int, torch.Tensor], list[torch.Tensor]]:
    """Returns a stand-in by each parameter's id, and the copies whose memory they share."""
    indices = [source_of(parameter).index for parameter in parameters]
    with copies.lock:
        copies.make_room(set(indices))
        whole = [copies.use(index, purpose()) for index in indices]
    made = _StandIns.apply(whole, *parameters)
    for stand_in, parameter in zip(made, parameters, strict=True):
        vars(stand_in).update({k: v for k, v in vars(parameter).items() if k != "_source"})
    return dict(zip(map(id, parameters), made, strict=True)), whole


def _pass_on_changes(stand_in: torch.Tensor, values: torch.Tensor, parameter: Any) -> None:
    source = source_of(parameter)
    if not stand_in.is_set_to(values):
        parameter.data = stand_in.detach()
    elif stand_in.is_inference() or _internals.version_of(stand_in) > 0:
        with source.copies.lock:
            source.copies.note_changed(source.index)
    if getattr(stand_in, _internals.GRADIENT_HOOKS):
        raise UsageError(
            "a compiled module has registered a hook on a sharded weight, which would not last. "
            "Register it outside forward, or list that layer in exclude_layer."
        )


def _saving(
    parameters: Sequence[Any], stand_ins: dict[int, torch.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Keeps autograd from holding the copies, unless other hooks decide what it holds."""
    if not torch.is_grad_enabled() or _internals.top_saved_tensor_hooks(False) is not None:
        return contextlib.nullcontext()
    by_memory = {(stand_ins[id(p)].data_ptr(), p.dtype): p for p in parameters}

    def pack(tensor: torch.Tensor) -> _Saved:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        address = tensor.untyped_storage().data_ptr() if is_plain else 0
        return _Saved(tensor, by_memory.get((address, tensor.dtype)))

    return torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack)
