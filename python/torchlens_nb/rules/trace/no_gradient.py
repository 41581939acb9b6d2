"""The rule `no_gradient`: weights shape the loss, but the way back to them is cut.

Weights that do not lead to the loss at all, as an unused head or an idle expert, are no finding.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from torchlens_nb.analysis.contributions import CHECKPOINT
from torchlens_nb.ops.table import LOSSES, SHAPED_AS, SHAPED_LIKE, canonical, functions
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import define

RULE = define(
    "no_gradient",
    "trace",
    "No gradient reaches weights that shape the loss",
    "remove what cuts the gradient",
    order=40,
)

_COPIES = functions("detach data tensor new_tensor deepcopy")
# Autograd goes through these, with a derivative of zero.
_DRAWS = functions("bernoulli normal poisson multinomial")
_STEPS = _DRAWS | functions("round floor ceil trunc sign sgn")
_COMPARE_WITH_TARGET = LOSSES | functions("sub rsub cosine_similarity dist")


@RULE.implement
def no_gradient(look: Inspection) -> Iterator[FindingRecord]:
    seeds = look.seeds()
    starved = [
        index
        for index, param in enumerate(look.params)
        if param.kind == "parameter" and param.requires_grad and look.recording.users_of[index]
        if param.grad is None or (param.grad.norm == 0 and not param.grad.nonfinite)
    ]
    if not starved or look.document.failure:
        return
    cuts = _cuts(look, seeds)
    behind: dict[int, list[int]] = defaultdict(list)
    for index in starved:
        ways = [cuts[user] for user in look.recording.users_of[index] if user in cuts]
        if ways and None not in ways:
            behind[max(way for way in ways if way is not None)].append(index)
    if not behind:
        yield from _nothing_learns(look, starved)
    alike: dict[object, list[int]] = defaultdict(list)
    for cut in sorted(behind):
        if not _is_deliberate(look, look.ops[cut], behind[cut]):
            alike[look.ops[cut].source, _cause(look.ops[cut])].append(cut)
    trainable = sum(prod(p.shape) for p in look.params if p.kind == "parameter" and p.requires_grad)
    for group in alike.values():
        params = sorted(index for cut in group for index in behind[cut])
        cause, advice = _cause(look.ops[group[0]])
        weights = sum(prod(look.params[index].shape) for index in params)
        yield look.finding(
            RULE,
            f"No gradient reaches {look.owners(params)}, because {cause} cuts it",
            ops=[look.ops[cut] for cut in group],
            params=params,
            evidence=f"{weights:,} of {trainable:,} trainable weights shape the loss and get none",
            advice=f"{advice}; if they are meant to stay fixed, call requires_grad_(False) on them",
            weights=weights,
            trainable=trainable,
        )


def _nothing_learns(look: Inspection, starved: list[int]) -> Iterator[FindingRecord]:
    """No weight at all has a gradient, although no op is known to cut it."""
    if any(param.grad and param.grad.norm != 0 for param in look.params):
        return
    last = next((op for op in look.ops if op.grad and op.grad.norm), None)
    users = [look.ops[user] for index in starved for user in look.recording.users_of[index]]
    # A loss of 0, as of a margin that is met, has nothing to teach.
    is_met = not any(look.ops[seed].absmax for seed in look.seeds())
    if last is None or (is_met and not _has_one_class(look, last)):
        return
    if any(look.params[index].grad for index in starved):
        why = f"it becomes 0 at {last.func}"
        advice = "look for an input in its flat range, a softmax over one class, or zero weights"
    elif any(op.requires_grad for op in users) and not any(op.grad for op in users):
        why = "the loss is made from a new tensor"
        advice = "compute the loss from the output itself, without item(), Variable or Parameter"
    else:
        return
    weights = sum(prod(look.params[index].shape) for index in starved)
    yield look.finding(
        RULE,
        f"No gradient reaches any weight, because {why}",
        ops=[last],
        params=starved,
        evidence=f"{counted(weights, 'trainable weight')} ran and got none",
        advice=advice,
        weights=weights,
    )


def _has_one_class(look: Inspection, op: OpRecord) -> bool:
    scores = look.operand(op, "input") if canonical(op.func) == "cross_entropy" else None
    return scores is not None and (scores.shape or ())[1:2] == (1,)


def _cuts(look: Inspection, seeds: tuple[int, ...]) -> dict[int, int | None]:
    """For each op that shapes the loss: the op that cuts its gradient, or None if none does."""
    cuts: dict[int, int | None] = dict.fromkeys(seeds)
    for op in reversed(look.ops[: max(seeds, default=-1) + 1]):
        if op.index not in cuts:
            continue
        if op.func in SHAPED_LIKE and op.func not in _COPIES:
            del cuts[op.index]
            continue
        cut = cuts[op.index]
        if cut is None and _stops_gradient(look, op):
            cut = cuts[op.index] = op.index
        elif cut is not None and _is_plain_cut(look, op) and not _is_plain_cut(look, look.ops[cut]):
            # All that follows a `detach` is without gradient too, until it meets another weight.
            cut = cuts[op.index] = op.index
        for parent in op.parents[:1] if op.func in SHAPED_AS else op.parents:
            if cut is None or parent not in cuts:
                cuts[parent] = cut
    return cuts


def _stops_gradient(look: Inspection, op: OpRecord) -> bool:
    # A copy that is made to require grad again starts a graph of its own.
    if op.func in _STEPS or op.func in _COPIES or not op.requires_grad:
        return not op.autograd_function or op.autograd_function == CHECKPOINT
    # A reentrant checkpoint runs its function again only for an input that requires grad.
    return op.autograd_function == CHECKPOINT and not _checkpoint_is_fed(look, op)


def _checkpoint_is_fed(look: Inspection, op: OpRecord) -> bool:
    """Whether a weight inside it got a gradient, judged at its last op alone."""
    if any(child.autograd_function == CHECKPOINT for child in look.children(op)):
        return True
    start = op.index
    while start and look.ops[start - 1].autograd_function == CHECKPOINT:
        start -= 1
    used = {arg.param for step in look.ops[start : op.index + 1] for arg in step.args} - {None}
    trainable = [look.params[at] for at in used if at is not None and look.params[at].requires_grad]
    return not trainable or any(param.grad for param in trainable)


def _is_plain_cut(look: Inspection, op: OpRecord) -> bool:
    """Whether this op itself drops a gradient that one of its operands could take."""
    if op.requires_grad:
        return op.func in _STEPS or op.func in _COPIES or op.autograd_function == CHECKPOINT
    return any(look.ops[parent].requires_grad for parent in op.parents) or any(
        arg.param is not None and look.params[arg.param].requires_grad for arg in op.args
    )


def _cause(op: OpRecord) -> tuple[str, str]:
    """What cuts the gradient at this op, and what to try."""
    if op.autograd_function == CHECKPOINT:
        return "a reentrant checkpoint whose inputs need no gradient", "pass use_reentrant=False"
    if op.func in _COPIES:
        name = {"data": ".data", "tensor": "torch.tensor"}.get(op.func, op.func)
        return name, f"remove that {name}"
    if op.kind == "opaque":
        return "code outside autograd", "keep to torch functions there"
    if op.func in _DRAWS:
        return op.func, "draw with rsample() or gumbel_softmax, or train on log_prob()"
    if op.func in _STEPS or "float" not in op.dtype:
        return op.func, "use a smooth function, such as softmax, or a straight-through estimator"
    return "no_grad", "move that code out of torch.no_grad()"


def _is_deliberate(look: Inspection, cut: OpRecord, params: list[int]) -> bool:
    """Teachers, target networks and a GAN's generator are cut off on purpose."""
    if cut.autograd_function or cut.func in _STEPS or not any(it.grad for it in look.params):
        return False
    updates = look.document.usage.updates if look.document.usage else {}
    if any(update.optimizer for update in updates.values()):
        return not any(index in updates and updates[index].optimizer for index in params)
    return _becomes_target(look, cut) or _is_separate_model(look, params)


def _becomes_target(look: Inspection, cut: OpRecord) -> bool:
    """Whether the value only ever meets the gradient's path as what a prediction is held to."""
    waiting, seen = [cut], {cut.index}
    meetings: list[OpRecord] = []
    for op in waiting:
        for child in look.children(op):
            if child.index not in seen and child.kind != "output":
                seen.add(child.index)
                (meetings if child.requires_grad else waiting).append(child)
    return all(
        any(look.ops[parent].requires_grad for parent in op.parents)
        and (op.func in _COMPARE_WITH_TARGET or _weighs_log_probabilities(look, op))
        for op in meetings
    )


def _weighs_log_probabilities(look: Inspection, op: OpRecord) -> bool:
    above = (canonical(look.ops[at].func) for at in op.parents)
    return canonical(op.func) == "mul" and "log_softmax" in above


def _is_separate_model(look: Inspection, params: list[int]) -> bool:
    """Whether they are in a model of a `record` block of which no weight has a gradient."""
    root = look.document.modules[0]
    if not look.document.open_ended or root.type != "block":
        return False
    models = {look.params[index].address.partition(".")[0] for index in params}
    return not any(p.grad and p.address.partition(".")[0] in models for p in look.params)
