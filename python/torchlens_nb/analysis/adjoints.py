"""The last step of a capture with gradients: what the hooks could not see.

It adds up the few adjoints that autograd never holds as one tensor, and finds the op whose
derivative made a non-finite gradient. Both need replay, so they are done once, here, and written
into the document, where files find them.
"""

from bisect import bisect_right
from contextlib import suppress

from torchlens_nb.analysis.contributions import (
    CHECKPOINT,
    Quantity,
    Use,
    contributions_to,
    hands_on,
    is_custom,
    is_seed,
    kind_of,
    pull_back,
    quantity_of,
    uses_of,
)
from torchlens_nb.analysis.gradients import spoiled_leaves
from torchlens_nb.analysis.harm import UNSCALE
from torchlens_nb.analysis.replay import remember_weights
from torchlens_nb.capture.gradient_sizes import size_of
from torchlens_nb.capture.gradients import Keep
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.table import SHAPED_LIKE, functions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Gradient, Notice, OpRecord

# Ops whose derivative can be infinite at a finite point. They are the suspects when the values
# that would settle it were not saved.
SINGULAR = functions(
    "sqrt rsqrt pow float_power log log2 log10 log1p div reciprocal exp std acos asin atan2 acosh "
    "atanh logit xlogy cdist logsumexp erfinv norm linalg_norm linalg_vector_norm hypot tan lgamma "
    "digamma"
)
# A replay that fails leaves one adjoint unknown; it must not cost the whole capture.
_CANNOT_REPLAY = (ValueUnavailableError, RuntimeError)


def complete(recording: Recording, keep: Keep) -> None:
    document = recording.document
    if document.backward is None:
        return
    remember_weights(recording)
    ops = document.ops
    unseen = _written_views(recording) | _handed_on(recording) | _checkpointed(recording)
    for index in sorted(unseen, reverse=True):
        _add_up(recording, ops[index], keep)
    _check_checkpoints(recording, unseen)
    _blame(recording)
    if any(op.nonfinite and op.func == UNSCALE for op in ops):
        _tell_faults_from_overflow(recording)
    for op in ops:
        if op.kind == "output":
            source = quantity_of(op.args[0])
            if grad := source.record(recording).grad:
                op.grad = Gradient(grad.norm, grad.nonfinite)
                slot = recording.slot(
                    "op_grad" if source.kind == "op" else "param_grad", source.position
                )
                recording.values.setdefault("op_grad", {})[op.index] = slot


def _written_views(recording: Recording) -> set[int]:
    """Views that were still read after a write to their memory. Autograd then bypasses them."""
    ops = recording.document.ops
    root = list(range(len(ops)))
    viewed: dict[int, int] = {}
    writes: dict[int, list[int]] = {}
    for op in ops:
        shared = op.aliases if op.mutates is None else op.mutates
        if shared is not None and (source := op.args[shared].op) is not None:
            root[op.index] = root[source]
            if op.mutates is None:
                viewed[op.index] = source
            else:
                writes.setdefault(root[source], []).append(op.index)
    last_read = [max(children, default=-1) for children in recording.children]
    for view, source in reversed(viewed.items()):
        last_read[source] = max(last_read[source], last_read[view])
    return {
        op.index
        for op in ops
        # An input that is a view of something outside has been left without a gradient.
        if op.requires_grad and (op.index in viewed or (op.kind == "input" and not op.grad))
        if (later := writes.get(root[op.index]))
        if bisect_right(later, op.index) < bisect_right(later, last_read[op.index])
    }


def _handed_on(recording: Recording) -> set[int]:
    """Ops that returned an operand with other uses, whose gradient their hook has seen too."""
    found: set[int] = set()
    for op in recording.document.ops:
        if op.grad and (same := hands_on(recording, op)) is not None:
            source = quantity_of(op.args[same])
            inherited = source.kind == "op" and source.position in found
            if inherited or len(uses_of(recording, source)) > 1 or is_seed(recording, source):
                found.add(op.index)
    return found


def _checkpointed(recording: Recording) -> set[int]:
    """Ops in a reentrant checkpoint. They ran under `no_grad`; hooks saw only outside uses."""
    ops = recording.document.ops
    found: set[int] = set()
    for op in ops:
        if op.autograd_function != CHECKPOINT:
            continue
        operands = (quantity_of(arg).record(recording) for arg in op.args if arg.is_tensor)
        op.requires_grad = (
            "float" in op.dtype
            and op.func not in ("detach", "data")
            and op.func not in SHAPED_LIKE
            and any(record.requires_grad for record in (*operands, *(ops[i] for i in op.parents)))
        )
        read_inside = any(ops[child].autograd_function for child in recording.children[op.index])
        if op.requires_grad and (read_inside or not op.grad):
            found.add(op.index)
    return found


def _add_up(recording: Recording, op: OpRecord, keep: Keep) -> None:
    quantity = Quantity("op", op.index)
    uses = [
        use
        for use in uses_of(recording, quantity)
        if kind_of(recording, quantity, use) in ("flow", "custom")
    ]
    if is_seed(recording, quantity) and not uses:
        return
    try:
        flows = [flow for use in uses if (flow := pull_back(recording, quantity, use)) is not None]
    except _CANNOT_REPLAY:
        flows = []
        op.grad = Gradient(None, op.grad.nonfinite if op.grad else 0)
    else:
        op.grad = None
    recording.values.get("op_grad", {}).pop(op.index, None)
    if flows:
        total = sum(flows[1:], flows[0])
        op.grad = size_of(total)
        keep("op_grad", op.index, total)


def _check_checkpoints(recording: Recording, derived: set[int]) -> None:
    """Replay cannot see a `no_grad` in a checkpoint, but what comes out must match autograd."""
    document = recording.document
    inside = (op for op in document.ops if op.autograd_function == CHECKPOINT and op.grad)
    for index in sorted({parent for op in inside for parent in op.parents} - derived):
        with suppress(*_CANNOT_REPLAY):
            quantity = Quantity("op", index)
            grad = quantity.adjoint(recording).to_dense()
            total = sum(part.value for part in contributions_to(recording, quantity))
            if (total - grad).norm() > 0.05 * grad.norm():
                text = (
                    f"The gradients in the checkpoint that reads {document.ops[index].label} are "
                    "not reliable: it may use no_grad inside. Use use_reentrant=False."
                )
                document.notices.append(Notice("checkpoint_gradients", text))


def _blame(recording: Recording) -> None:
    """Follows non-finite gradients from the leaves they spoiled up to a finite adjoint."""
    ops = recording.document.ops
    stack = spoiled_leaves(recording)
    seen = set(stack)
    while stack:
        quantity = stack.pop()
        culprits = _culprits(recording, quantity)
        grad = quantity.record(recording).grad
        if not culprits and quantity.kind == "op" and grad and grad.nonfinite:
            grad.began_here = True
        for consumer in culprits:
            if _is_finite(grad := ops[consumer].grad):
                assert grad is not None
                grad.began_here = True
                _look_for_hook(recording, quantity)
            elif (step := Quantity("op", consumer)) not in seen:
                seen.add(step)
                stack.append(step)


def _look_for_hook(recording: Recording, quantity: Quantity) -> None:
    """A gradient that its one use does not account for was changed on its way."""
    document, uses = recording.document, uses_of(recording, quantity)
    # The gradients of several passes, or of several uses, can overflow when they are added up.
    if len(uses) > 1 or (document.backward and len(document.backward.seeds) > 1):
        return
    text = (
        f"The derivative of {document.ops[uses[0].consumer].label} is finite when it is replayed, "
        "so look for a hook that changes the gradient there."
    )
    notice = Notice("gradient_hook", text)
    if notice not in document.notices and _spoils(recording, quantity, uses[0]) is False:
        document.notices.append(notice)


def _culprits(recording: Recording, quantity: Quantity) -> set[int]:
    """The consumers that sent non-finite cells back to this value."""
    document = recording.document
    ops = document.ops
    uses = [
        use
        for use in uses_of(recording, quantity)
        if ops[use.consumer].grad or is_custom(ops[use.consumer])
    ]
    consumers = {use.consumer for use in uses}
    if len(consumers) == 1 or not any(_is_finite(ops[index].grad) for index in consumers):
        return consumers
    tried = {use: _spoils(recording, quantity, use) for use in uses}
    if guilty := {use.consumer for use, spoils in tried.items() if spoils}:
        return guilty
    unknown = {use.consumer for use, spoils in tried.items() if spoils is None}
    if carriers := {index for index in unknown if not _is_finite(ops[index].grad)}:
        return carriers
    suspects = {i for i in unknown if ops[i].func in SINGULAR or is_custom(ops[i])} or unknown
    if len(suspects) > 1:
        labels = ", ".join(ops[index].label for index in sorted(suspects)[:8])
        text = f'The non-finite gradient began at one of {labels}; save="all" tells which.'
        document.notices.append(Notice("gradient_origin", text))
    return suspects


def _tell_faults_from_overflow(recording: Recording) -> None:
    """A loss scaler skips a step for any bad gradient, also one that no smaller scale cures."""
    document, unknown = recording.document, []
    hooked = any(notice.code == "gradient_hook" for notice in document.notices)
    for op in document.ops:
        if op.grad and op.grad.began_here:
            fails = _fails_at_any_scale(recording, op)
            op.grad.singular = bool(fails)
            if fails is None or hooked:
                unknown.append(op.label)
    if unknown:
        text = (
            f"It is not known whether the backward of {unknown[-1]} overflowed or fails at any "
            "scale. If the scale keeps falling, it fails."
        )
        document.notices.append(Notice("scaler_cause_unknown", text))


def _fails_at_any_scale(recording: Recording, op: OpRecord) -> bool | None:
    """Whether the op's derivative is not finite in itself. None when that cannot be told."""
    ops = recording.document.ops
    if any(found.origins for parent in op.parents if (found := ops[parent].nonfinite)):
        return True
    if op.grad is None or op.grad.nonfinite:
        return False
    if is_custom(op):
        return None
    try:
        flows = [
            pull_back(recording, quantity_of(arg), Use(op.index, position), scale=0)
            for position, arg in enumerate(op.args)
            if arg.is_tensor and quantity_of(arg).record(recording).requires_grad
        ]
    except _CANNOT_REPLAY:
        if op.func not in SINGULAR:
            return False
        # A modest gradient does not overflow a dtype that has float32's range.
        operands = (quantity_of(arg).record(recording) for arg in op.args if arg.is_tensor)
        is_narrow = any(record.dtype == "float16" for record in (op, *operands))
        return None if is_narrow or (op.grad.norm or 0) >= 1e19 else True
    return any(flow is not None and not flow.isfinite().all() for flow in flows)


def _spoils(recording: Recording, quantity: Quantity, use: Use) -> bool | None:
    try:
        flow = pull_back(recording, quantity, use)
    except _CANNOT_REPLAY:
        return None
    return flow is not None and not flow.isfinite().all()


def _is_finite(grad: Gradient | None) -> bool:
    return grad is not None and grad.norm is not None and not grad.nonfinite
