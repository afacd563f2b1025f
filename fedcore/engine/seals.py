"""What a client checks before it joins a sealed cohort."""

from dataclasses import dataclass

from fedcore.engine import messages as m
from fedcore.engine.plan import Plan
from fedcore.secagg.keys import Roster
from fedcore.secagg.manifest import Manifest
from fedcore.secagg.member import Violation


@dataclass(frozen=True)
class Invited:
    """An invitation that the client has answered with `Ready`."""

    invite: m.Invite
    """Without the model and the shared state, which only the work needs."""
    sent: bytes
    """Its hash, for the manifest."""
    blocks: tuple[int, ...]
    """Those that the client has trained."""

    @property
    def tag(self) -> m.Tag:
        return self.invite.tag


def follows(plan: Plan, tag: m.Tag, invited: m.Tag) -> bool:
    """Whether a sum may hold the work of this invitation."""
    if plan.is_asynchronous(invited.sum):
        return invited.round <= tag.round <= invited.round + plan.job.cohort.max_staleness
    return (tag.round, tag.attempt) == (invited.round, invited.attempt)


def checked(plan: Plan, seal: m.Seal, invited: Invited, name: str, roster: Roster) -> Manifest:
    """The sum's manifest, as the client called `name` builds it. Raises `Violation` if no honest server would ask."""
    tag, members, task = seal.tag, seal.members, invited.tag.sum
    if tag.sum != task and not (tag.sum == "scale" and plan.layout(task).scaled):
        raise Violation(f"the job plans no {tag.sum} then")
    if name not in members or list(members) != sorted(roster.keys() & members):
        raise Violation("the cohort leaves out this client, or has a member twice or from outside the roster")
    if len(members) < plan.smallest:
        raise Violation(f"the cohort has {len(members)} members, and the job promises {plan.smallest}")
    if seal.blocks or invited.blocks:
        _check_blocks(plan, seal, name, invited.blocks)
    if len(seal.exponents) != len(plan.layout(tag.sum, seal.blocks).scaled):
        raise Violation("the grid does not fit the model")
    manifest = plan.manifest(seal, invited.sent)
    if manifest.has_thin_block(members):
        raise Violation(f"a set of blocks has fewer than {manifest.fewest_in_block} clients")
    return manifest


def _check_blocks(plan: Plan, seal: m.Seal, name: str, trained: tuple[int, ...]) -> None:
    """Each member vouches for its own blocks, and all sign the whole list."""
    if not (plan.blocks and len(seal.blocks) == len(seal.members) and all(map(plan.blocks.is_valid, seal.blocks))):
        raise Violation("the blocks do not fit the model or the cohort")
    if not set(seal.blocks[seal.members.index(name)]) <= set(trained):
        raise Violation("this client is listed for a block that it did not train")
