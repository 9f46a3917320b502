"""A variable kernel on a GPU, which is compiled for each size that it meets."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from tunecli.core.records import Candidate
from tunecli.core.settings import Settings
from tunecli.core.tensors import Signature
from tunecli.measure import trial
from tunecli.runtime.arrays import is_torch
from tunecli.runtime.cuda import CudaKernel
from tunecli.runtime.variable import AnySize
from tunecli.spec.workloads import workload_from
from tunecli.targets.backend import Rejected, describe
from tunecli.tuning.plan import Plan

_KEPT = 256  # sizes


class PerSize:
    """Stands in for `tuned`, the exported kernel. `entry` is that one's, in the manifest."""

    def __init__(self, tuned: CudaKernel, entry: dict[str, Any]) -> None:
        self._tuned, self._entry = tuned, entry
        self._workload = workload_from(entry["workload"])
        freed = self._workload.op.freed()
        self.signature = Signature.of_extents(freed.inputs(), freed.outputs(), 0, 0, 0)
        self._kernel = lru_cache(_KEPT)(self._compiled)
        self._unbound = lru_cache(1)(self.bind)

    def bind(self, **tensors: Any) -> AnySize:
        """Each size packs the constants in its own way, so they are copied and kept."""
        held = {t.name: tensors.pop(t.name) for t in self.signature.variables if t.name in tensors}
        self._tuned.bind(**tensors)  # which names whatever is wrong with them
        kept = {name: x.clone() if is_torch(x) else x.copy() for name, x in tensors.items()}
        return AnySize(
            self.signature,
            held,
            lambda sizes: self._kernel(*sorted(sizes.items())).bind(**kept, **held),
        )

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self._unbound()(*args, **named)

    def _compiled(self, *sizes: tuple[str, int]) -> CudaKernel:
        """With the config that is most like the tuned one, or else a default."""
        op: Any = self._workload.op
        if dict(sizes) == op.tuned_sizes():
            return self._tuned
        gpu = describe(f"cuda:{self._entry['machine']['arch']}", None)
        plan = Plan(replace(self._workload, op=op.at(dict(sizes))), gpu, Settings())
        candidates = list(plan.defaults)
        if space := plan.spaces.get(template := self._entry["template"]):
            candidates.insert(0, Candidate(template, space.nearest(self._entry["config"])))
        for candidate in candidates:
            try:
                compiled = trial.compiled(plan.job, candidate)
            except Rejected:
                continue
            return CudaKernel(compiled.module.load(), compiled.signature, self._tuned.device)
        raise ValueError(f"no template builds at {dict(sizes)}")
