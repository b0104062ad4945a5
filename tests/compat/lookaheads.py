"""Lookahead over Adam, in the ways that programs wrote it. None calls `Optimizer.__init__`."""

from collections import defaultdict

import torch
from torch.optim import Adam, Optimizer

PERIOD = 3


class Listing(Optimizer):
    """Has neither `state` nor `defaults`, and keeps its slow weights in a list."""

    def __init__(self, groups):
        self.inner = Adam(groups)
        self.param_groups, self.steps = self.inner.param_groups, 0
        self.slow = [weight.detach().clone() for weight in self.weights()]

    def weights(self):
        return [weight for group in self.param_groups for weight in group["params"]]

    def slow_weights(self):
        return self.slow

    @torch.no_grad()
    def step(self, closure=None):
        slow_weights = self.slow_weights()
        self.inner.step()
        self.steps += 1
        if self.steps % PERIOD == 0:
            for slow, fast in zip(slow_weights, self.weights(), strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))


class Stateful(Listing):
    """Keeps its slow weights in a `state` of its own."""

    def __init__(self, groups):
        self.inner = Adam(groups)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.state, self.steps = defaultdict(dict), 0

    def slow_weights(self):
        return [self.state[fast].setdefault("slow", fast.clone()) for fast in self.weights()]


class Delegating(Stateful):
    """Saves only the inner optimizer."""

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class ById(Stateful):
    """Saves its slow weights under `id(weight)`, as torch 1.4 did."""

    def state_dict(self):
        slow = {id(weight): state for weight, state in self.state.items()}
        return {**self.inner.state_dict(), "slow": slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        super().load_state_dict({**state, "state": state["slow"]})
        self.param_groups = self.inner.param_groups
