"""Who would be left at each stage of a round's sums, and so which of them would open, were the messages sent."""

from collections.abc import Mapping, Sequence

from fedcore.engine import messages as m
from fedcore.engine.plan import Plan
from fedcore.engine.sums import require, require_quorums
from fedcore.secagg.unmask import holders_of, require_helpers
from fedcore.simulation import faults

_AFTER_UPLOAD = (m.Confirmation, m.Reveal)


class Attendance:
    """For one round."""

    def __init__(self, plan: Plan, round: int) -> None:
        self._plan, self.round = plan, round
        self._has_scale = False
        self._spent: dict[str, set[str]] = {}
        """By sum: who has uploaded to it under distributed noise, and so sits out its retries."""

    def uploaders(self, tag: m.Tag, invited: Sequence[str]) -> list[str]:
        """Those whose work is in the sum, if it opens and the work does not fail."""
        in_scale, in_own = self._leaving(tag, invited)
        early = {name for name, stage in in_own.items() if stage not in _AFTER_UPLOAD}
        gone = {*in_scale, *early, *self._spent.get(tag.sum, ())}
        return [name for name in invited if name not in gone]

    def play(self, tag: m.Tag, invited: Sequence[str], missing: dict[str, str]) -> tuple[tuple[str, ...], int]:
        """The survivors and the size of the sealed cohort, or the server's error. `missing` has those who declined."""
        in_scale, in_own = self._leaving(tag, invited)
        missing |= dict.fromkeys(self._spent.get(tag.sum, set()).intersection(invited), "spent")
        missing |= {name: "silent" for name, stage in in_own.items() if stage is m.Ready and name not in missing}
        members = tuple(name for name in invited if name not in missing)
        require(self._plan.smallest, members)
        if self._needs_scale(tag):
            self._sum(tag, members, in_scale, missing)
            self._has_scale = True
            members = tuple(name for name in members if name not in missing)
        return self._sum(tag, members, in_own, missing), len(members)

    def _needs_scale(self, tag: m.Tag) -> bool:
        return bool(self._plan.layout(tag.sum).scaled) and not self._has_scale

    def _leaving(self, tag: m.Tag, invited: Sequence[str]) -> tuple[dict[str, type], dict[str, type]]:
        """For the scale sum and for the task's own: the first answer that each client who vanishes does not give."""
        job = self._plan.job
        in_scale: dict[str, type] = {}
        in_own: dict[str, type] = {}
        for name in invited if job.simulation and job.simulation.dropout else ():
            stage, is_early = faults.fate(job, tag, name)
            if stage and (self._plan.secure or stage not in _AFTER_UPLOAD):
                (in_scale if is_early and stage is not m.Ready and self._needs_scale(tag) else in_own)[name] = stage
        return in_scale, in_own

    def _sum(
        self, tag: m.Tag, members: tuple[str, ...], leaving: Mapping[str, type], missing: dict[str, str]
    ) -> tuple[str, ...]:
        plan = self._plan
        if not leaving:
            require(plan.smallest, members)
            return members
        manifest = plan.manifest(m.Seal(tag, members, (0,) * len(plan.layout(tag.sum).scaled)), b"")
        graph = manifest.graph

        def without(*stages: type) -> tuple[str, ...]:
            missing.update({name: "silent" for name in members if leaving.get(name) in stages})
            return tuple(name for name in members if name not in missing)

        def after(*stages: type) -> tuple[str, ...]:
            require(manifest.threshold, left := without(*stages))
            require_quorums(graph, left)
            return left

        if not plan.secure:
            return after(m.Keys, m.Shares, m.Upload)
        after(m.Keys)
        maskers = after(m.Shares)
        if plan.noise == "distributed":
            self._spent.setdefault(tag.sum, set()).update(maskers)
        survivors = after(m.Upload)
        after(m.Confirmation)
        helpers = set(without(m.Reveal))
        require_helpers(manifest, helpers)
        for name in maskers if manifest.sparse else ():
            holders_of(manifest, name, helpers)
        return survivors
