"""From what the check of a step has found to a fault: replay the step, and say what that shows."""

import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.capture.session import is_capturing
from torchlens_nb.errors import TorchVersionError
from torchlens_nb.export.report.ranks import NEVER, Moment, moment_of
from torchlens_nb.questions.watch.norms import cells
from torchlens_nb.questions.watch.peers import Peers
from torchlens_nb.questions.watch.replay import Replay, Replayer, WouldWaitError
from torchlens_nb.questions.watch.symptoms import Pass, Symptoms
from torchlens_nb.records.run import FaultKind, FaultRecord
from torchlens_nb.records.schema import Notice
from torchlens_nb.results.trace import Trace
from torchlens_nb.tensors.facts import name_of

_NOT_REPRODUCED_CODE = "not_reproduced"
_NOT_REPRODUCED = (
    "The step may depend on something that a replay does not repeat: compiled or nondeterministic "
    "kernels, Python state, or code between the backward pass and the update"
)
_WOULD_WAIT = "The step cannot be replayed, because that would wait for the other ranks"
_GAP = (
    "The loss uses a tensor whose making was not seen, as of compiled loss code or of code before "
    "the model's call, and the fault may have begun there"
)


class Diagnosis(NamedTuple):
    record: FaultRecord
    trace: Trace | None


def diagnose(
    replayer: Replayer, peers: Peers, symptoms: Symptoms, meeting: str | None, replays: bool = True
) -> Diagnosis:
    """meeting: names a meeting at which every rank replays the step, so that they may wait."""
    fault = FaultRecord(symptoms.step, _kind(symptoms), _seen(symptoms))
    fault.parameter = next(iter(symptoms.weights or symptoms.buffers), None)
    fault.skips = symptoms.skips
    fault.unexplained, trace = "Only the first few faults of a run are traced", None
    if replays:
        trace = _find_pass(replayer, peers, symptoms, fault, meeting)
    if symptoms.ruined:
        trace = _explain_update(replayer, symptoms, fault)
    if trace is not None and (first_bad := verdict_of(trace.recording).first_bad) is not None:
        fault.module = trace.recording.module_of(trace.recording.document.ops[first_bad]).address
    if peers.rank is not None and (_is_own_error(symptoms) or not fault.unexplained):
        fault.began_on = (peers.rank,)
    if trace is not None and fault.unexplained:
        text = f"This replay of step {fault.step:,} did not reproduce the fault of that step."
        trace.recording.document.notices.insert(0, Notice(_NOT_REPRODUCED_CODE, text))
    return Diagnosis(fault, trace)


def _is_own_error(symptoms: Symptoms) -> bool:
    """As opposed to the error that a rank gets from a collective when another has died."""
    if symptoms.error is None:
        return False
    *_, (frame, _) = traceback.walk_tb(symptoms.error.__traceback__)
    return not frame.f_globals.get("__name__", "").startswith(
        ("torch.distributed", "torch.autograd", "torch.nn.parallel")
    )


def _kind(symptoms: Symptoms) -> FaultKind:
    signs: dict[FaultKind, object] = {
        "exception": symptoms.error,
        "optimizer": symptoms.ruined,
        "weight": symptoms.weights,
        "loss": any(each.is_bad for each in symptoms.passes),
        "gradient": symptoms.gradients,
        "buffer": symptoms.buffers,
    }
    return next((kind for kind, sign in signs.items() if sign), "loss")


def _seen(symptoms: Symptoms) -> str:
    if symptoms.error is not None:
        message = str(symptoms.error).encode(errors="backslashreplace").decode()
        return f"{type(symptoms.error).__name__}: {message[:500].rstrip('.')}"
    if symptoms.ruined:
        weights = _named([held.address for held in symptoms.ruined])
        by = type(symptoms.optimizer).__name__ if symptoms.optimizer else "the loop"
        ruined = f"its state {symptoms.state} for" if symptoms.state else "the weight"
        return f"the update of {by} made {ruined} {weights} not finite"
    if symptoms.skips:
        return f"the loop skipped {symptoms.skips} bad batches in a row"
    signs = [f"the loss is {each.value}" for each in symptoms.passes if each.is_bad][:1]
    for noun, addresses in (
        ("weight", symptoms.weights),
        ("gradient of", symptoms.gradients),
        ("buffer", symptoms.buffers),
    ):
        signs += [f"the {noun} {_named(addresses)} is not finite"] if addresses else []
    return "; ".join(signs)


def _named(addresses: Sequence[str]) -> str:
    return addresses[0] + (f" (and {len(addresses) - 1:,} more)" if addresses[1:] else "")


def _find_pass(
    replayer: Replayer, peers: Peers, symptoms: Symptoms, fault: FaultRecord, meeting: str | None
) -> Trace | None:
    """Replay the backward passes of the step, those with a bad loss first, until one fails.

    Ranks whose model waits for other ranks go through this together, pass by pass.
    """
    passes = symptoms.passes
    fault.micro_batches = len(passes)
    kept = {at for at, each in enumerate(passes) if each.entry and not is_capturing()}
    bad = {at for at, each in enumerate(passes) if each.is_bad}
    fault.unexplained = "The step could not be replayed, because its calls were not seen or kept"
    if symptoms.error is not None and not passes:
        fault.unexplained = "The step was not replayed, which would take more memory still"
    if symptoms.is_final:
        fault.unexplained = "It was found at the end of the block, so there is no step to replay"
        return None
    if is_capturing():
        fault.unexplained = "The step ran inside a capture, so look for the fault in that trace"
    if meeting:
        everyone = peers.exchange(f"{meeting}/passes", (kept, bad)).values()
        kept = set.intersection(*(set(found) for found, _ in everyone))
        bad = set.union(*(set(found) for _, found in everyone))
        kept = kept if len(everyone) == len(peers.ranks) else set()
    elif peers.model_communicates:
        fault.unexplained = _WOULD_WAIT
        return None
    first = None
    for position in sorted(kept, key=lambda at: (at not in bad, at)):
        try:
            trace, why = _replay(replayer, passes[position], symptoms, alone=not meeting)
        except TorchVersionError as error:
            trace, why = None, f"The step could not be replayed, because {error}"
        except Exception as error:
            trace, why = None, f"The replay failed with {type(error).__name__}: {error}"
        is_found = not why
        if meeting:
            is_found = any(peers.exchange(f"{meeting}/{position}", is_found).values())
        if is_found or first is None:
            first = trace, why, position
        if is_found:
            break
    if first is None:
        return None
    trace, fault.unexplained, fault.micro_batch = first
    fault.is_dropped = passes[first[2]].is_dropped
    return trace


def _replay(replayer: Replayer, done: Pass, symptoms: Symptoms, alone: bool) -> tuple[Trace, str]:
    """The trace of the pass, and why it does not show the fault if it does not."""
    assert done.entry is not None
    trace, replay = replayer.trace(done.entry, alone, as_raised=bool(symptoms.error))
    is_refused = trace.outcome == "failed" and bool(replay.losses) and symptoms.error is None
    if is_refused and alone and done.is_bad and done.made_by:
        # A hook may refuse a second backward pass, as Opacus's does. A bad loss shows without one.
        trace, replay = replayer.trace(done.made_by.entry)
    return trace, _why_not_reproduced(trace, replay, symptoms, done.is_bad)


def _why_not_reproduced(trace: Trace, replay: Replay, symptoms: Symptoms, bad_loss: bool) -> str:
    failure, first_bad = trace.recording.document.failure, trace.health.first_bad
    if failure and failure.type == WouldWaitError.__name__:
        return _WOULD_WAIT
    if symptoms.error is not None:
        return "" if failure and failure.type == type(symptoms.error).__name__ else _NOT_REPRODUCED
    if replay.has_gap and (failure or first_bad is None or _is_tracked_input(trace)):
        return _GAP
    if failure:
        return f"The replay raised {failure.type}, which the step did not"
    loss_is_finite = bool(replay.losses) and all(loss.isfinite().all() for loss in replay.losses)
    if trace.health.ok is not False or (bad_loss and loss_is_finite and not replay.has_gap):
        unread = symptoms.weights and not (bad_loss or symptoms.gradients)
        return "This step does not use the bad cells" if unread else _NOT_REPRODUCED
    return ""


def _is_tracked_input(trace: Trace) -> bool:
    op = trace.recording.document.ops[verdict_of(trace.recording).first_bad or 0]
    return op.kind == "input" and op.requires_grad and op.name == "tensor"


def _explain_update(replayer: Replayer, symptoms: Symptoms, fault: FaultRecord) -> Trace | None:
    held, optimizer = symptoms.ruined[0], symptoms.optimizer
    weight = held.get()
    group = next((each for each in symptoms.groups if any(p is weight for p in each["params"])), {})
    fault.parameter, fault.cause = held.address, _cause_of_update(weight, optimizer, group)
    if not symptoms.saw_gradients:
        fault.cause = "its gradient, which was not checked, may be the cause"
    if symptoms.state:
        fault.is_in_state, fault.cause = True, _cause_in_state(weight)
    fault.unexplained = "The update could not be made again"
    if optimizer is None or hasattr(weight, "placements") or is_capturing():
        return None
    if type(optimizer).__module__.startswith("torch.distributed"):
        return None
    trace = replayer.trace_update(weight, optimizer, group)
    if trace.outcome == "failed" or trace.health.ok is not False:
        return None
    text = (
        f"This is the update of {held.address} made again. The weight and the optimizer's state "
        "stand in for those before the update, with zero in each cell that it ruined."
    )
    trace.recording.document.notices.insert(0, Notice("stand_in", text))
    fault.unexplained = ""
    return trace


def _cause_in_state(weight: torch.Tensor) -> str:
    limit = f"{name_of(weight.dtype)}, whose limit is {torch.finfo(weight.dtype).max:.3g}"
    return f"the square of a finite gradient overflows {limit}; clip the gradients"


def _cause_of_update(
    weight: torch.Tensor, optimizer: torch.optim.Optimizer | None, group: dict[str, Any]
) -> str:
    dtype = name_of(weight.dtype)
    settings = {
        name: float(value)
        for name, value in group.items()
        if isinstance(value, float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }
    for name, setting in settings.items():
        if not math.isfinite(setting):
            return f"its {name} is {setting}"
    if group.get("eps") == 0:
        return "eps is zero, so where the squared gradient is zero too it divides by zero"
    if "eps" in settings and torch.tensor(settings["eps"], dtype=weight.dtype) == 0:
        return (
            f"eps={settings['eps']:g} is zero in {dtype}, so where the squared gradient underflows "
            "it divides by zero; keep the weights in float32, or raise eps"
        )
    state = optimizer.state.get(weight, {}) if optimizer else {}
    for name, tensor in state.items():
        value = cells(tensor) if isinstance(tensor, torch.Tensor) else None
        if value is not None and not value.isfinite().all():
            return f"its state {name} is not finite, though the gradient was"
    value = cells(weight)
    if value is not None and value.isnan().any():
        return "it computed a NaN from a finite gradient"
    rate = f" with lr={settings['lr']:g}" if "lr" in settings else ""
    return f"the step{rate} overflowed {dtype}, whose limit is {torch.finfo(weight.dtype).max:.3g}"


def find_rank(peers: Peers, symptoms: Symptoms, diagnosis: Diagnosis, meeting: str) -> None:
    """Averaging spreads a bad gradient to every rank, so each says when it went bad by itself."""
    fault, trace = diagnosis
    explained = trace is not None and not fault.unexplained
    moment = moment_of(trace.recording) if trace is not None and explained else Moment(NEVER)
    signs = (symptoms.ruined, symptoms.weights, explained, any(it.is_bad for it in symptoms.passes))
    # With sharded gradients, the rank where the fault began may hold none of the bad ones.
    order: tuple[object, ...] = (
        not (symptoms or explained),
        fault.step,
        *(not sign for sign in signs),
        *moment,
    )
    order += (not explained and fault.kind == "gradient",)
    verdict = f"{fault.seen}: {fault.cause}" if fault.cause else fault.seen
    if trace is not None and explained and not fault.cause:
        verdict = verdict_of(trace.recording).headline
    everyone = peers.exchange(f"{meeting}/verdicts", (order, verdict, fault))
    earliest = min(found[0] for found in everyone.values())
    first = [rank for rank, found in everyone.items() if found[0] == earliest]
    there, theirs = everyone[first[0]][1], msgspec.convert(everyone[first[0]][2], FaultRecord)
    fault.began_on = ()
    fault.step, fault.kind = theirs.step, theirs.kind
    # Bad gradients alone, which no replay explains, may have come from any rank.
    if theirs.kind != "gradient" or not theirs.unexplained:
        fault.began_on = tuple(first)
    if peers.rank not in first:
        fault.verdict_there = there
        if trace is not None:
            notices = trace.recording.document.notices
            notices[:] = [each for each in notices if each.code != _NOT_REPRODUCED_CODE]
