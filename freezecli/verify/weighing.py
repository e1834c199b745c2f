"""Turn what a candidate did with each call into evidence, with the referee's help where it missed the tolerance."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from freezecli.core.safeguards import ExactSigmoid, Safeguard
from freezecli.report.data import OutputRecord
from freezecli.verify.compare import Tolerance
from freezecli.verify.evidence import OUT_OF_SCALE, Evidence, fault
from freezecli.verify.plan import Call, Kind
from freezecli.verify.referee import Dispute, Referee


@dataclass
class Reply:
    """What a candidate did with one call, before the referee has been asked."""

    call: Call
    rejection: str | None = None
    is_fatal: bool = False
    records: list[OutputRecord] = field(default_factory=list)
    disputes: list[Dispute] = field(default_factory=list)
    substantial: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Scales:
    """Weighs the replies of one load of a candidate."""

    referee: Referee
    tolerance: Tolerance
    # Whether the job could give the candidate this safeguard.
    can_add: Callable[[Safeguard], bool]
    evidence: Evidence
    # Gathers the replies that reject a probe.
    rejected: list[Reply]

    def settle(self, replies: Iterable[Reply], *, has_state: bool) -> Call | None:
        """Weigh them in order. For a model with state, stops at a call that is no evidence, and returns it."""
        evidence = self.evidence
        for reply in replies:
            call = reply.call
            if reply.rejection and call.must_be_answered:
                evidence.add(fault(call.method, f"it raises: {reply.rejection}", call, self.tolerance), call)
            elif reply.is_fatal and call.safeguard is not None and self.can_add(call.safeguard):
                evidence.need(call.safeguard)
            elif reply.rejection:
                self.rejected.append(reply)
            elif self._weigh(reply) and evidence.failed_call is None:
                evidence.answered.append(call)
                continue
            if evidence.failed_call is not None or (evidence.safeguards and not call.is_made_up):
                break
            if has_state:
                return call
        return None

    def _weigh(self, reply: Reply) -> bool:
        """Add a reply to the evidence. False if it is none: the source is ambiguous, or a safeguard is to come."""
        evidence = self.evidence
        call = reply.call
        records = list(reply.records)
        refereed = []
        is_ambiguous = False
        has_used_precedent = False
        for dispute in reply.disputes:
            can_be_rounding = self.tolerance.allows_rounding and not dispute.record.mismatch
            if can_be_rounding and (usual := self.referee.by_precedent(dispute)):
                records.append(usual)
                has_used_precedent = True
            elif can_be_rounding and (ruling := self.referee.as_rounding(dispute)):
                records.append(ruling.record)
                refereed.append(ruling.distances)
            elif self.referee.is_plainly_in_doubt(dispute):
                is_ambiguous = True
            elif can_be_rounding and (stepped := self.referee.within_a_step(dispute)):
                records.append(stepped)
                evidence.stepped.add(stepped.name)
            elif self._needs_exact_sigmoid(dispute):
                evidence.need(ExactSigmoid())
                return False
            elif call.is_made_up and self.referee.is_in_doubt(dispute, self.tolerance):
                is_ambiguous = True
            else:
                records.append(dispute.record)
        is_wrong = any(record.severity > 1 for record in records)
        if is_wrong and call.safeguard is not None and self.can_add(call.safeguard):
            evidence.need(call.safeguard)
            return False
        if is_ambiguous and not is_wrong:
            evidence.ambiguous.append(call)
            return False
        for record in records:
            evidence.add(record, call)
        for distances in refereed:
            evidence.refereed.setdefault(distances.name, distances)
        if has_used_precedent:
            evidence.by_precedent.append(call)
        evidence.substantial |= reply.substantial
        return True

    def _needs_exact_sigmoid(self, dispute: Dispute) -> bool:
        """Not for values far out of scale: on those, any network with gates magnifies their error."""
        if dispute.call.kind in OUT_OF_SCALE or not self.can_add(ExactSigmoid()):
            return False
        return self.referee.is_due_to_kernels(dispute)


def is_announced(rejected: Call) -> bool:
    """Whether a listed condition says that the file rejects this call."""
    return rejected.breaks_condition or rejected.kind is Kind.NAN


def warnings_for(rejected: list[Reply]) -> list[str]:
    unannounced = [reply for reply in rejected if not is_announced(reply.call)]
    if not unannounced:
        return []
    first, *others = unannounced
    calls = first.call.label
    if others:
        calls += f" (and {len(others)} more)"
    return [f"the file rejects {calls}, which the source accepts: {first.rejection}"]
