"""Optimizers as users write them, which the workers do not implement."""

import torch
from torch.optim import Optimizer


def with_gradients(group):
    return [p for p in group["params"] if p.grad is not None]


class Counting(Optimizer):
    """Needs whole matrices, and counts in its entries, its groups and itself."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in with_gradients(group):
                state = self.state[p]
                state["updates"] = state.get("updates", 0) + 1
                state["average"] = 0.8 * state.get("average", 0) + p.grad
                rows = state.setdefault("rows", [torch.zeros(len(p), device=p.device)])[0]
                rows.add_(p.grad.square().reshape(len(p), -1).mean(1))
                scale = (rows / state["updates"]).sqrt().add(0.01).view(-1, *[1] * (p.ndim - 1))
                warmth = min(1, (self.calls + group["count"]) / 8)
                p.sub_(state["average"] / scale, alpha=group["lr"] * warmth / 4)


class ByIdentity(Optimizer):
    """Looks its parameters up, keeps flags in their entries, and assigns to `.data`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters := list(parameters), {"lr": lr})
        self.rates = {p: 1 + place / 4 for place, p in enumerate(parameters)}
        for p in parameters:
            self.state[p]["decays"] = p.ndim > 1

    def step(self):
        for group in self.param_groups:
            for p in with_gradients(group):
                kept = 0.95 if self.state[p]["decays"] else 1
                p.data = p.data * kept - p.grad * group["lr"] * self.rates[p]


class NeverSkipping(Optimizer):
    """Takes a missing gradient for zero."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(0.97).sub_(0 if p.grad is None else p.grad * group["lr"])


class Coupling(Optimizer):
    """Divides by the largest element of any gradient."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        parameters = with_gradients(self.param_groups[0])
        largest = max(p.grad.abs().max() for p in parameters)
        for p in parameters:
            p.sub_(p.grad / largest * self.param_groups[0]["lr"])


class CouplingLater(Optimizer):
    """Divides by the largest element of any gradient, but only at every 500th step."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        largest = max(p.grad.abs().max() for p in with_gradients(group))
        for p in with_gradients(group):
            p.sub_(p.grad / (1 if group["count"] % 500 else largest) * group["lr"])


class ByPlace(Optimizer):
    """Has a lower rate for all but the first four tensors that have gradients."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for place, p in enumerate(with_gradients(self.param_groups[0])):
            p.sub_(p.grad * self.param_groups[0]["lr"] / (1 if place < 4 else 10))


class Noisy(torch.optim.SGD):
    """Adds noise that is too faint to show in the weights."""

    @torch.no_grad()
    def step(self):
        for p in with_gradients(self.param_groups[0]):
            p.sub_(p.grad + torch.randn_like(p) * 1e-9, alpha=self.param_groups[0]["lr"])


class Clearing(Counting):
    def step(self):
        super().step()
        self.zero_grad()


class Hoarding(Optimizer):
    """Keeps its momentum outside `state`."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.momenta = {}

    @torch.no_grad()
    def step(self):
        for p in with_gradients(self.param_groups[0]):
            self.momenta[p] = 0.9 * self.momenta.get(p, 0) + p.grad
            p.sub_(self.momenta[p] * self.param_groups[0]["lr"])
