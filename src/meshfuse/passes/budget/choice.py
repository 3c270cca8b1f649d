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
    def __init__(self, joint: internals.Joint) -> None:
        self._timeline = timeline = Timeline(joint)
        reads = (
            timeline.owner[n]
            for call in joint.forward
            if timeline.owner[call] is call
            for n in call.all_input_nodes
        )
        self._streams = {node for node, count in Counter(reads).items() if count > 1}
        self._seconds = {node: costs.seconds(node) for node in joint.forward}
        self._sizes = {node for node in joint.forward if isinstance(example(node), _SYMBOLS)}
        self._repeatable = {node for node in joint.graph.nodes if costs.can_be_repeated(node)}
        self._first = self._plan(set(joint.saved))

    def _plan(self, saved: set[Node]) -> _Plan:
        owners = {self._timeline.owner[node] for node in saved}
        return _Plan(
            saved, sum(self._timeline.bytes[o] for o in owners), self._timeline.peak(saved)
        )

    def _steps(self, views: set[Node], plan: _Plan) -> list[Node]:
        """The calls that compute `views` from the plan's other tensors and from any size."""
        return self._timeline.needed(views, (plan.saved - views) | self._sizes)

    def _candidates(self, plan: _Plan, keeps_streams: bool) -> Iterator[set[Node]]:
        """The saved views of each tensor. Those that free the most in the least time come first."""
        timeline, groups = self._timeline, defaultdict[Node, set[Node]](set)
        for node in timeline.needed(plan.saved, set()):
            if node in plan.saved:
                groups[timeline.owner[node]].add(node)
        least = self._first.saved_bytes * profit.BUDGET_MIN_SHARE

        def rank(owner: Node) -> tuple[bool, float]:
            seconds = sum(self._seconds.get(step, 0) for step in self._steps(groups[owner], plan))
            return keeps_streams and owner in self._streams, seconds / timeline.bytes[owner]

        large = (owner for owner in groups if timeline.bytes[owner] > least)
        return (groups[owner] for owner in sorted(large, key=rank))

    def _without(self, views: set[Node], plan: _Plan) -> _Plan | None:
        steps = self._steps(views, plan)
        if not self._repeatable.issuperset(steps):
            return None
        inputs = {step for step in steps if step.op == "placeholder"}
        sizes = {n for step in steps for n in step.all_input_nodes if n in self._sizes}
        return self._plan((plan.saved - views) | inputs | sizes)

    def plans(self, *, is_part: bool, keeps_streams: bool) -> list[_Plan]:
        """Each plan gives up one tensor more than the one before it.

        A residual stream is cheap to compute again, but only from the first layer on. With
        `keeps_streams`, tensors that several calls read are given up last, as by a checkpoint.
        """
        plans = [self._first]

        def sweep(allows: Callable[[int], bool]) -> bool:
            """Give up each tensor that leaves an allowed peak. Returns whether there was one."""
            count = len(plans)
            for views in self._candidates(plans[-1], keeps_streams):
                if (plan := self._without(views, plans[-1])) and allows(plan.peak):
                    plans.append(plan)
            return len(plans) > count

        while sweep(lambda peak: peak < plans[-1].peak):
            pass
        sweep(lambda peak: peak <= plans[-1].peak)
        while is_part and sweep(lambda peak: peak <= self._first.peak):
            pass
        return plans


def _clearly_apart(plans: list[_Plan]) -> list[_Plan]:
    """The first plan, and those whose peaks are so far apart that no error of the estimate swaps
    them. They are picked from the end, so that the least memory is among them."""
    first, kept = plans[0], list[_Plan]()
    for plan in reversed(plans[1:]):
        least = kept[-1].peak * profit.BUDGET_STEP if kept else 0
        if least <= plan.peak <= first.peak / profit.BUDGET_STEP:
            kept.append(plan)
    return [first, *reversed(kept)]


def choose_saved(joint: internals.Joint, budget: float, *, is_part: bool = False) -> list[Node]:
    """The plans do not depend on the budget, and none has a higher peak than the one before it.
    The budget says where to stop, between the first plan and the last.

    If the graph `is_part` of a larger program, as a layer that is compiled alone is, its saved
    tensors lie beside the peaks of all later parts. Then those count, and its own peak only may
    not pass the first plan's.
    """
    search = _Search(joint)
    searches = [search.plans(is_part=is_part, keeps_streams=flag) for flag in (False, True)]

    def memory(plan: _Plan) -> int:
        return plan.saved_bytes + (0 if is_part else plan.peak)

    plans = min(searches, key=lambda plans: plans[-1].saved_bytes if is_part else plans[-1].peak)
    plans = plans if is_part else _clearly_apart(plans)
    least, most = memory(plans[-1]), memory(plans[0])
    plan = next(plan for plan in plans if memory(plan) <= least + budget * (most - least))
    return [node for node in joint.graph.nodes if node in plan.saved]
