"""One ATen graph, from placement to a callable."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch._dynamo import config as dynamo_config

from torch_disc import events
from torch_disc.execution.codegen import python_function
from torch_disc.execution.folded_weights import FrozenWeights
from torch_disc.execution.region import Region
from torch_disc.execution.verify.region import VerifiedRegion
from torch_disc.lowering.ir.graph import Graph, Node, Var
from torch_disc.options import Options
from torch_disc.planning.mutation.in_place import write_in_place
from torch_disc.planning.mutation.updates import update_in_pieces
from torch_disc.planning.offsets import with_run_time_offsets
from torch_disc.planning.partition import partition
from torch_disc.planning.placement import Decision, Site, account, place
from torch_disc.planning.transfers import with_transfers
from torch_disc.runtime.accelerators import Accelerator
from torch_disc.traits import Trait

_numbers = itertools.count()


@dataclass(frozen=True)
class Plan:
    decisions: Mapping[Node, Decision]
    steps: Graph  # calls of Regions, and the ATen ops between them
    run: Callable[[list[Any]], Any]


class CompiledGraph:
    """Planned at its first call, so that errors reach the user as they are, and not wrapped by Dynamo."""

    _boxed_call = True  # AOTAutograd passes a list, which is emptied to free inputs early

    def __init__(self, graph: Graph, options: Options, role: str = "inference") -> None:
        self.graph = graph
        self.options = options
        self.role = role  # inference, forward or backward
        self.name = f"{role}_{next(_numbers)}"
        self._plan: Plan | None = None
        self._frozen: FrozenWeights | None = None
        self._accelerators: set[Accelerator] = set()
        self._settings: list[Any] = []
        self._settled_at: int | None = None  # the revision, if nothing else can outdate the plan
        self._lock = threading.Lock()
        events.captured(self)

    def __call__(self, inputs: list[Any]) -> Any:
        if self._settled_at == Accelerator.revision:
            return self._plan.run(inputs)  # type: ignore[union-attr]
        if self.options.freeze and self.role == "inference":
            inputs += self._frozen_weights(inputs)
        return self.plan().run(inputs)

    def _frozen_weights(self, inputs: list[Any]) -> Sequence[Any]:
        with self._lock:
            if self._frozen is None:  # only a real call shows which inputs are parameters
                self._frozen, self._plan = FrozenWeights(self.graph, inputs), None
        return self._frozen(inputs)

    @property
    def is_planned(self) -> bool:
        return self._plan is not None

    def plan(self) -> Plan:
        if self._plan is None or self._settings != self._present_settings():
            with self._lock:
                if self._plan is None or self._settings != self._present_settings():
                    revision = Accelerator.revision
                    self._plan = plan = self._make_plan()
                    self._accelerators = {d.site.accelerator for d in plan.decisions.values() if d.site}
                    self._settings = [revision, *self._present_settings()[1:]]
                    is_live = any(map(_has_live_traits, self._accelerators))
                    self._settled_at = None if is_live or self.options.freeze else revision
        return self._plan

    def _present_settings(self) -> list[Any]:
        """What a plan depends on that may change between calls."""
        return [Accelerator.revision, *[accelerator.live_traits() for accelerator in self._accelerators]]

    def _make_plan(self) -> Plan:
        backward = self.role == "backward"
        graph = self._frozen.graph if self._frozen else self.graph
        graph = graph if backward else with_transfers(graph)
        graph = write_in_place(with_run_time_offsets(graph))
        decisions = place(graph, self.options, backward)
        in_pieces = any(
            d.site and Trait.UPDATES_IN_PIECES in d.site.capabilities.traits for d in decisions.values()
        )
        if in_pieces and (pieces := update_in_pieces(graph)) is not graph:
            graph, decisions = pieces, place(pieces, self.options, backward)
        account(decisions, self.options)
        steps = partition(graph, decisions, self._region_factory())
        events.planned(self.name, steps)
        return Plan(decisions, steps, python_function(steps, self.name, boxed=True))

    def _region_factory(self) -> Callable[[Graph, Site], Region]:
        # Dynamo's guards cover a forward's inputs, while hooks can change what a backward gets.
        # With this setting, the default in torch 2.11, they also miss a weight whose `.data` is replaced.
        trusted = self.role != "backward" and not dynamo_config.use_recursive_dict_tags_for_guards
        guarded = {x for x in self.graph.inputs if isinstance(x, Var) and trusted}
        numbers = itertools.count()
        kind = VerifiedRegion if self.options.verify else Region
        return lambda body, site: kind(
            f"{self.name}.region_{next(numbers)}", body, site, self.options, guarded
        )


def _has_live_traits(accelerator: Accelerator) -> bool:
    return getattr(accelerator.live_traits, "__func__", None) is not Accelerator.live_traits
