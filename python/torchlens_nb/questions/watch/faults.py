"""What becomes of a fault: the ranks agree on it, it is traced, and it is raised or warned of."""

from collections.abc import Callable

import numpy as np

from torchlens_nb.errors import warn
from torchlens_nb.questions.watch.check import Checked, Checker
from torchlens_nb.questions.watch.diagnosis import Diagnosis, diagnose, find_rank
from torchlens_nb.questions.watch.norms import Numbers
from torchlens_nb.questions.watch.peers import Peers, copies_of
from torchlens_nb.questions.watch.replay import Replayer
from torchlens_nb.questions.watch.result import Fault, Run, TrainingFault
from torchlens_nb.questions.watch.symptoms import Symptoms
from torchlens_nb.records.run import FaultRecord

# How long a rank waits for the others: when they must all have seen the fault, since gradients are
# averaged, and when they may well have gone on to their next step.
LONG_SECONDS, SHORT_SECONDS = 60.0, 1.0
# An alarm has reached every rank by the check after the one in which it was raised.
MEETINGS_FOR_AN_ALARM = 2
# Up to so many ranks add up the norms of their shards in each step.
RANKS_THAT_SHARE_NORMS = 64
LISTED_FAULTS, TRACED_FAULTS = 100, 4


class Faults:
    def __init__(
        self,
        run: Run,
        checker: Checker,
        peers: Peers,
        replayer: Replayer,
        raises: bool,
        announce: Callable[[Fault], None],
    ) -> None:
        # The exception that is on its way out of the block.
        self.leaving: BaseException | None = None
        self._run, self._checker, self._peers, self._replayer = run, checker, peers, replayer
        self._raises, self._announce = raises, announce
        self._has_warned = False
        self._meetings_due = 0
        self._shares_norms = True
        # A fault of this rank that the others have not heard of yet.
        self._held: tuple[Symptoms, Diagnosis] | None = None

    def check_with_peers(self, checked: Checked, meeting: str) -> None:
        """Every rank comes here at this point of its step, which `meeting` names."""
        __tracebackhide__ = True
        peers = self._peers
        if not (peers.is_parallel and peers.are_all_watching()):
            self.give_up_on_peers()
            self.report(checked.symptoms)
            return
        symptoms = checked.symptoms
        if symptoms and not self._held:
            peers.raise_alarm()
            self._meetings_due = MEETINGS_FOR_AN_ALARM
        shares = peers.is_sharded and self._shares_norms
        shares &= len(peers.ranks) <= RANKS_THAT_SHARE_NORMS
        if not shares and not self._meetings_due and peers.hears_new_alarm():
            self._meetings_due = MEETINGS_FOR_AN_ALARM
        if peers.is_sharded and not shares:
            self._run.state.notice("The norms in the history are those of this rank's shards.")
        if shares or self._meetings_due:
            is_shared = shares or (symptoms and symptoms.gradients) or not symptoms
            own = _squares(checked) if shares else b""
            found = self._meet(meeting, symptoms, own, LONG_SECONDS if is_shared else SHORT_SECONDS)
            if shares and found and len(set(map(len, found))) == 1 and all(found):
                checked.norms = _whole_norms(checked, found)
            elif shares:
                self._shares_norms = False

    def finish_with_peers(self, symptoms: Symptoms | None) -> None:
        """A fault in the last step has no later check in which to reach the other ranks."""
        __tracebackhide__ = True
        peers = self._peers
        if peers.is_parallel and self.leaving is None and peers.are_all_watching():
            if symptoms and not self._held:
                peers.raise_alarm()
            if symptoms or self._held or self._meetings_due or peers.hears_new_alarm():
                self._meetings_due = 1
                self._meet("end", symptoms, b"", SHORT_SECONDS)
                return
        self.give_up_on_peers()
        self.report(symptoms)

    def _meet(
        self, meeting: str, symptoms: Symptoms | None, own: bytes, seconds: float
    ) -> list[bytes] | None:
        __tracebackhide__ = True
        peers, has_fault = self._peers, bool(symptoms or self._held)
        step = symptoms.step if symptoms else self._run.steps
        # A rank without a fault is here for the sake of others, who wait only so long themselves.
        seconds = seconds if has_fault or own else SHORT_SECONDS
        found = peers.meet(meeting, (has_fault, self._raises, own), seconds)
        self._meetings_due = max(self._meetings_due - 1, 0)
        is_healthy = found is not None and not any(each[0] for each in found.values())
        if not is_healthy and peers.settle(meeting, found is not None):
            found = found or peers.read(meeting)
            all_raise = all(each[1] for each in found.values())
            held, self._held, self._meetings_due = self._held, None, 0
            peers.hears_new_alarm()
            symptoms = held[0] if held else symptoms or Symptoms(step, self._replayer.passes())
            # A replay of a model that waits for other ranks is made only when the job ends anyway.
            together = meeting if all_raise and peers.model_communicates else None
            if together and any(peers.exchange(f"{meeting}/held", bool(held)).values()):
                together = None
            diagnosis = held[1] if held else diagnose(self._replayer, peers, symptoms, together)
            find_rank(peers, symptoms, diagnosis, meeting)
            self._conclude(symptoms, diagnosis, may_raise=all_raise)
        elif not is_healthy:
            if symptoms and not self._held:
                self._held = symptoms, diagnose(self._replayer, peers, symptoms, None)
            if not self._meetings_due:
                self.give_up_on_peers()
        return [each[2] for each in found.values()] if found else None

    def give_up_on_peers(self) -> None:
        if held := self._held:
            self._held = None
            self._conclude(*held, may_raise=False)

    def report(self, symptoms: Symptoms | None) -> None:
        """A fault that this rank has by itself."""
        __tracebackhide__ = True
        if symptoms is None or (self._checker.is_in_fault and symptoms.error is None):
            return
        has_room = len(self._run.faults) <= TRACED_FAULTS
        diagnosis = diagnose(self._replayer, self._peers, symptoms, None, replays=has_room)
        if not symptoms:
            if diagnosis.record.unexplained:
                return
            diagnosis.record.seen = "the loop raised an exception before its backward pass"
        self._conclude(symptoms, diagnosis, may_raise=not self._peers.is_parallel)

    def report_dead_device(self, record: FaultRecord) -> None:
        run = self._run
        fault = Fault(run.state, record, None)
        (run.set_fault if run.fault is None else run.add_later_fault)(fault)
        self._announce(fault)
        if self.leaving is not None:
            self.leaving.add_note(f"tl.watch: {fault.verdict.headline}")

    def _conclude(self, symptoms: Symptoms, diagnosis: Diagnosis, may_raise: bool) -> None:
        __tracebackhide__ = True
        run = self._run
        fault = Fault(run.state, diagnosis.record, diagnosis.trace)
        # An exception that the loop has dealt with gives way to a later NaN.
        if run.fault is None or (run.fault.kind == "exception" and symptoms.error is None):
            run.set_fault(fault)
            self._announce(fault)
        elif len(run.faults) < LISTED_FAULTS:
            run.add_later_fault(fault)
            self._announce(fault)
        else:
            run.state.notice(f"Only the first {LISTED_FAULTS} faults are listed.")
        if self.leaving is not None and self.leaving is not symptoms.error:
            self.leaving.add_note(f"tl.watch: {fault.verdict.headline}")
        if symptoms.error is not None or self.leaving is not None:
            return
        if self._raises and may_raise:
            raise TrainingFault(str(fault), run, fault)
        if self._raises:
            run.state.notice("The fault was not raised, since other ranks would wait for this one.")
        self._checker.is_in_fault = True
        self._checker.tolerance.ignore_buffers(symptoms.buffers)
        if not self._has_warned:
            self._has_warned = True
            warn("training_fault", fault.verdict.headline if run.view else str(fault))


def _whole_norms(checked: Checked, of_ranks: list[bytes]) -> list[Numbers]:
    """The norms over all ranks, from the `_squares` of each rank's shards."""
    weights = [weight for each in checked.measured for weight in each.objects]
    copies = [copies_of(weight, len(of_ranks)) for weight in weights]
    total = np.sum([np.frombuffer(each, "<f8") for each in of_ranks], 0)
    ends = np.cumsum([len(each.objects) for each in checked.measured])
    return np.split(np.sqrt(total / copies), ends[:-1])


def _squares(checked: Checked) -> bytes:
    with np.errstate(over="ignore"):
        return np.square(np.hstack(checked.norms)).astype("<f8").tobytes()
