"""Choosing the saved tensors that backward computes again instead."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from meshfuse import internals
from meshfuse.graph.values import example
from meshfuse.passes import profit
from meshfuse.passes.budget import costs
from meshfuse.passes.budget.timeline import Timeline

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


class _Plan(NamedTuple):
    saved: set[Node]
    saved_bytes: int
    peak: int


class _Search:
    def __init__(self, joint: internals.Joint, *, keeps_streams: bool) -> None:
        """A residual stream is cheap to compute again, but only from the first layer on. With
        `keeps_streams`, tensors that several calls read are given up last, as by a checkpoint."""
        self._timeline = timeline = Timeline(joint)
        reads = (
            timeline.owner[n]
            for call in joint.forward
            if timeline.owner[call] is call
            for n in call.all_input_nodes
        )
        self._last = {node for node, count in Counter(reads).items() if keeps_streams and count > 1}
        self._seconds = {node: costs.seconds(node) for node in joint.forward}
        self._sizes = {node for node in joint.forward if isinstance(example(node), _SYMBOLS)}
        self._repeatable = {node for node in joint.graph.nodes if costs.can_be_repeated(node)}
        self.plans = [self._plan(set(joint.saved))]

    def _plan(self, saved: set[Node]) -> _Plan:
        owners = {self._timeline.owner[node] for node in saved}
        return _Plan(
            saved, sum(self._timeline.bytes[o] for o in owners), self._timeline.peak(saved)
        )

    def _steps(self, views: set[Node]) -> list[Node]:
        """The calls that compute `views` from the other saved tensors and from any size."""
        return self._timeline.needed(views, (self.plans[-1].saved - views) | self._sizes)

    def _candidates(self) -> Iterator[set[Node]]:
        """The saved views of each tensor. Those that free the most in the least time come first."""
        timeline, groups = self._timeline, defaultdict[Node, set[Node]](set)
        for node in timeline.needed(self.plans[-1].saved, set()):
            if node in self.plans[-1].saved:
                groups[timeline.owner[node]].add(node)
        least = self.plans[0].saved_bytes * profit.BUDGET_MIN_SHARE

        def rank(owner: Node) -> tuple[bool, float]:
            seconds = sum(self._seconds.get(step, 0) for step in self._steps(groups[owner]))
            return owner in self._last, seconds / timeline.bytes[owner]

        large = (owner for owner in groups if timeline.bytes[owner] > least)
        return (groups[owner] for owner in sorted(large, key=rank))

    def run(self, is_part: bool) -> list[_Plan]:
        while self._sweep(lambda new, last: new.peak < last.peak):
            pass
        self._sweep(lambda new, last: new.peak <= last.peak)
        while is_part and self._sweep(lambda new, last: new.peak <= self.plans[0].peak):
            pass
        return self.plans

    def _sweep(self, allows: Callable[[_Plan, _Plan], bool]) -> bool:
        """Give up each tensor that the peak allows. Returns whether there was one."""
        count = len(self.plans)
        for views in self._candidates():
            steps, last = self._steps(views), self.plans[-1]
            if self._repeatable.issuperset(steps):
                inputs = {step for step in steps if step.op == "placeholder"}
                sizes = {n for step in steps for n in step.all_input_nodes if n in self._sizes}
                plan = self._plan((last.saved - views) | inputs | sizes)
                if allows(plan, last):
                    self.plans.append(plan)
        return len(self.plans) > count


def choose_saved(joint: internals.Joint, budget: float, *, is_part: bool = False) -> list[Node]:
    """The plans do not depend on the budget, and none has a higher peak than the one before it.
    The budget says where to stop, between the first plan and the last.

    If the graph `is_part` of a larger program, as a layer that is compiled alone is, its saved
    tensors lie beside the peaks of all later parts. Then those count, and its own peak only may
    not pass the first plan's.
    """
    searches = [_Search(joint, keeps_streams=flag).run(is_part) for flag in (False, True)]

    def memory(plan: _Plan) -> int:
        return plan.saved_bytes + (0 if is_part else plan.peak)

    plans = min(searches, key=lambda plans: plans[-1].saved_bytes if is_part else plans[-1].peak)
    least, most = memory(plans[-1]), memory(plans[0])
    plan = next(plan for plan in plans if memory(plan) <= least + budget * (most - least))
    return [node for node in joint.graph.nodes if node in plan.saved]
