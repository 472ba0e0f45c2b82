"""Finds out whether an optimizer treats its tensors one by one, and how much state it keeps.

A few small tensors take some steps together, and then each takes them alone. If the results differ,
so would those of a job in which each rank updates other tensors.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.packing import pack
from shardkeep.torch._optimizers.runner import Counters, Item, Runner, alike, refusal

_TENSORS_OF_A_GROUP = 3
_MAGNITUDES = (10.0, 0.01, 1.0)  # One for each step, so that any clipping comes and goes.
# The trial then jumps to just before this step, which is past any warm-up, and a multiple of most
# intervals. Float32 still counts it exactly.
_LATE_STEP = 10_080_000
_META = torch.device("meta")


def is_wrapper(optimizer: Any) -> bool:
    return any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())


def probe(optimizer: Any, device: torch.device) -> Runner:
    """Returns a runner for the optimizer, or raises if none would reproduce its step."""
    name = type(optimizer).__name__
    if is_wrapper(optimizer):
        raise UsageError(
            f"{name} wraps another optimizer. Pass that one, and go on calling {name}."
        )
    runner = Runner(optimizer)
    with torch.compiler.set_stance("force_eager"):
        try:
            try:
                together = _Trial(runner, device).run(apart=False)
            except Exception:
                runner.takes_small_tensors = False
                together = _Trial(runner, device).run(apart=False)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"{name} cannot take a step on some of its parameters, without a closure, so it "
                f"cannot be sharded. A trial raised {type(error).__name__}: {error}"
            ) from error
        if any(item.gradient is None or not item.gradient.any() for item in together.items):
            raise refusal(optimizer, "clears the gradients in its step")
        _check_storable(name, runner, together, device)
        for runner.needs_stand_ins in (True,) if together.counters else (False, True):
            with contextlib.suppress(Exception):
                if _Trial(runner, device).run(apart=True).agrees_with(together):
                    if not _agrees_later(runner, device) or not _agrees_in_halves(runner, device):
                        break
                    runner.moves_without_gradient = _Trial(runner, device).moves_without_gradient()
                    return runner
    raise refusal(
        optimizer,
        "updates a tensor differently when it is alone. It couples tensors or keeps state outside "
        "optimizer.state",
    )


def _agrees_later(runner: Runner, device: torch.device) -> bool:
    """Some optimizers couple their tensors only after a warm-up, or every so many steps."""
    try:
        together = _Trial(runner, device).run(apart=False).jump().run(apart=False)
    except Exception:  # It has a table of steps, or the like, and so tells nothing.
        return True
    return _Trial(runner, device).run(apart=True).jump().run(apart=True).agrees_with(together)


def _agrees_in_halves(runner: Runner, device: torch.device) -> bool:
    """A rule may depend on a tensor's place in a group that is longer than the trial's."""
    groups = runner.optimizer.param_groups
    if not runner.takes_small_tensors or all(
        len(g["params"]) <= _TENSORS_OF_A_GROUP for g in groups
    ):
        return True
    whole, halves = (_Trial(runner, device, everything=True) for _ in range(2))
    whole.step_once([whole.items])
    halves.step_once([halves.items[::2], halves.items[1::2]])
    return halves.agrees_with(whole)


def _jumped(value: Any) -> Any:
    """Moves all that looks like a count of the trial's steps to just before the late step."""
    if isinstance(value, dict):
        return {key: _jumped(item) for key, item in value.items()}
    is_number = type(value) in (int, float) or (torch.is_tensor(value) and value.ndim == 0)
    counts = is_number and value in (len(_MAGNITUDES), len(_MAGNITUDES) + 1)
    return value + (_LATE_STEP - 2 - len(_MAGNITUDES)) if counts else value


def state_sizes(runner: Runner, device: torch.device) -> dict[int, int]:
    """Returns the bytes that each trainable parameter's state needs, by the parameter's id."""
    sizes, known = {}, {}
    for number, group in enumerate(runner.optimizer.param_groups):
        for parameter in filter(_is_trained, group["params"]):
            plain = {k: v for k, v in vars(parameter).items() if isinstance(v, bool | int | str)}
            key = number, parameter.shape, repr((runner.flags_of(parameter), plain))
            if key not in known:
                known[key] = _state_size(runner, parameter, device)
            sizes[id(parameter)] = known[key]
    return sizes


def _is_tiny(rate: Any) -> bool:
    return (isinstance(rate, int | float) or torch.is_tensor(rate)) and bool(rate < 1e-5)


def _is_trained(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.numel() > 0


def _state_size(runner: Runner, parameter: torch.Tensor, device: torch.device) -> int:
    def size_on(device: torch.device) -> int:
        item = runner.new_item(parameter, device, small=False)
        item.gradient = torch.ones_like(item.values)
        others = [
            [(p, 1.0) for p in group["params"] if p is not parameter and _is_trained(p)]
            for group in runner.optimizer.param_groups
        ]
        runner.run([item, *runner.stand_ins(others, device)], probing=True)
        return runner.encoding.size_of(item.entry, device)

    with torch.compiler.set_stance("force_eager"):
        try:
            return size_on(_META)
        except Exception:  # A step that reads a value needs real ones.
            return size_on(device)


def _check_storable(name: str, runner: Runner, trial: "_Trial", device: torch.device) -> None:
    try:
        for item in trial.items:
            runner.encoding.size_of(item.entry, device)
        pack(vars(trial.counters))
    except UsageError as error:
        raise UsageError(
            f"{name} keeps state that cannot be sharded. It must be tensors and plain data, in "
            f"optimizer.state[p]: {error}"
        ) from None


def _close(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.float(), second.float()
    tolerance = 1e-4 * float(first.abs().max()) if first.numel() else 0
    return torch.allclose(first, second, rtol=1e-3, atol=tolerance, equal_nan=True)


class _Trial:
    """Steps a few of each group's parameters, from values that are the same every time."""

    def __init__(self, runner: Runner, device: torch.device, everything: bool = False) -> None:
        self._runner, self._device = runner, device
        self._generator = torch.Generator().manual_seed(0)
        groups = runner.optimizer.param_groups
        chosen = [
            [*filter(_is_trained, g["params"])] if everything else _sample(g["params"])
            for g in groups
        ]
        self._groups = [
            [runner.new_item(p, device, runner.takes_small_tensors) for p in own] for own in chosen
        ]
        self.items = [item for group in self._groups for item in group]
        for item in self.items:
            item.values = self._random(item) / 64  # Small weights do not hide a small update.
        self._initial = [item.values.clone() for item in self.items]
        # A warm-up starts near zero, which would hide every update.
        self._rates = [{"lr": g["lr"] + 0.01} if _is_tiny(g.get("lr")) else {} for g in groups]
        self.counters = Counters(self._rates)

    def run(self, apart: bool) -> "_Trial":
        self._add_rates()
        for magnitude in _MAGNITUDES:
            self.step_once([[item] for item in self.items] if apart else [self.items], magnitude)
        pairs = zip(self.counters.groups, self._rates, strict=True)
        self.counters.groups = [{k: g[k] for k in g.keys() - rate.keys()} for g, rate in pairs]
        return self

    def step_once(self, parts: Sequence[Sequence[Item]], magnitude: float = 1) -> None:
        for place, item in enumerate(self.items):
            item.gradient = self._random(item) * magnitude * (place % 8 + 1)
        self._step(parts)

    def jump(self) -> "_Trial":
        for item in self.items:
            item.entry = _jumped(item.entry)
        groups, attributes, state = vars(self.counters).values()
        self.counters = Counters([*map(_jumped, groups)], _jumped(attributes), _jumped(state))
        return self

    def _add_rates(self) -> None:
        pairs = zip(self._rates, self.counters.groups, strict=True)
        self.counters.groups = [rates | counters for rates, counters in pairs]

    def agrees_with(self, other: "_Trial") -> bool:
        return alike(self._results(), other._results(), _close)

    def moves_without_gradient(self) -> bool:
        """Most optimizers skip such a tensor. Some take its gradient for zero."""
        self.run(apart=False)
        self._add_rates()
        item, before = self.items[0], self.items[0].values.clone()
        item.gradient = None
        try:
            self._runner.run(self.items, self.counters, probing=True)
        except Exception:  # Such an optimizer is never given one.
            return False
        return not torch.equal(item.values, before)

    def _step(self, parts: Sequence[Sequence[Item]]) -> None:
        norms = {id(i): 0.0 if i.gradient is None else float(i.gradient.norm()) for i in self.items}
        outcomes = []
        for part in parts:
            present = {*map(id, part)}
            absent = [
                [(item.parameter, norms[id(item)]) for item in group if id(item) not in present]
                for group in self._groups
            ]
            items = [*part, *self._runner.stand_ins(absent, self._device)]
            outcomes.append(self._runner.run(items, self.counters, probing=True))
        if not all(alike(vars(outcome), vars(outcomes[0]), _close) for outcome in outcomes):
            raise UsageError("its counters depend on the tensors.")
        self.counters = outcomes[0] if outcomes else self.counters

    def _results(self) -> Any:
        pairs = zip(self.items, self._initial, strict=True)
        return [(item.values - initial, item.entry) for item, initial in pairs], vars(self.counters)

    def _random(self, item: Item) -> torch.Tensor:
        values = torch.randn(
            item.values.shape, generator=self._generator, dtype=torch.float32, device="cpu"
        )
        return values.to(self._device)


def _sample(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the smallest parameters, with as many numbers of dimensions among them as it can."""
    ordered = sorted(filter(_is_trained, parameters), key=torch.numel)
    firsts = {*map(id, {p.ndim: p for p in reversed(ordered)}.values())}
    return sorted(ordered, key=lambda p: id(p) not in firsts)[:_TENSORS_OF_A_GROUP]
