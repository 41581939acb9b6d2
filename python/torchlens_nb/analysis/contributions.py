"""Where an adjoint came from: one contribution for each use of the value.

Autograd only ever shows the sum. A contribution is worked out on request, by replaying the one
op that used the value and pulling that op's adjoint back through it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from torchlens_nb.analysis.replay import check_replayed, operand_value, replay
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, Geometry, OpRecord, ParamRecord
from torchlens_nb.records.values import WHY_MISSING

# "flow" is the chain rule. "stop" (detach, no_grad, no derivative) and "unused" (the consumer does
# not lead to the loss) are zero. "seed" and "custom" (a custom autograd function, TorchScript or
# an intervention) are what the others leave of the adjoint.
Kind = Literal["flow", "seed", "stop", "unused", "custom"]

CHECKPOINT = "CheckpointFunction"


class Quantity(NamedTuple):
    """A value that can have an adjoint, by its position among the ops or the parameters."""

    kind: Literal["op", "param"]
    position: int

    def record(self, recording: Recording) -> OpRecord | ParamRecord:
        document = recording.document
        return (document.ops if self.kind == "op" else document.params)[self.position]

    def adjoint(self, recording: Recording) -> torch.Tensor:
        record = self.record(recording)
        name = record.label if isinstance(record, OpRecord) else record.address
        slot = recording.slot("op_grad" if self.kind == "op" else "param_grad", self.position)
        return slot.get(f"the gradient of {name}")


class Use(NamedTuple):
    consumer: int
    operand: int


@dataclass(frozen=True, eq=False)
class Contribution:
    """The part of an adjoint that came back through operand `operand` of the op `consumer`."""

    consumer: str
    operand: int
    value: torch.Tensor
    kind: Kind = "flow"


def contributions(recording: Recording, index: int) -> list[Contribution]:
    op = recording.document.ops[index]
    if op.kind == "output":
        return contributions_to(recording, quantity_of(op.args[0]))
    return contributions_to(recording, Quantity("op", index))


def contributions_to(recording: Recording, quantity: Quantity) -> list[Contribution]:
    """They add up to the adjoint."""
    document = recording.document
    if document.backward is None:
        raise ValueUnavailableError(f"there are no contributions: {WHY_MISSING['no_grad']}")
    ops, record = document.ops, quantity.record(recording)
    uses = uses_of(recording, quantity)
    parts = [(ops[use.consumer].label, use, kind_of(recording, quantity, use)) for use in uses]
    if is_seed(recording, quantity) and record.grad:
        outputs = (i for i in recording.children[quantity.position] if ops[i].kind == "output")
        start = next(outputs, quantity.position)
        parts.append((ops[start].label, Use(start, 0), "seed"))
    if record.grad:
        rest = quantity.adjoint(recording)
    else:
        dtype = getattr(torch, record.dtype)
        rest = torch.zeros((), dtype=dtype, device="cpu").expand(record.shape or ())
    zero = torch.zeros((), dtype=rest.dtype, device=rest.device).expand(rest.shape)
    flows = {use: pull_back(recording, quantity, use) for _, use, kind in parts if kind == "flow"}
    if any(kind in ("seed", "custom") for _, _, kind in parts):
        rest = rest.to_dense() - sum(f.to(rest.device) for f in flows.values() if f is not None)
    found = []
    for label, use, kind in parts:
        value = flows.get(use)
        if kind in ("seed", "custom"):
            value, rest = rest, zero
        elif kind == "flow" and value is None:
            kind = "stop"
        found.append(Contribution(label, use.operand, zero if value is None else value, kind))
    return found


def quantity_of(arg: Arg) -> Quantity:
    if arg.op is not None:
        return Quantity("op", arg.op)
    assert arg.param is not None
    return Quantity("param", arg.param)


def uses_of(recording: Recording, quantity: Quantity) -> list[Use]:
    """Every read of the value, in execution order. Being returned is not a use."""
    return recording.memo(_index_uses).get(quantity, [])


def is_seed(recording: Recording, quantity: Quantity) -> bool:
    backward = recording.document.backward
    return backward is not None and quantity.kind == "op" and quantity.position in backward.seeds


def kind_of(recording: Recording, quantity: Quantity, use: Use) -> Kind:
    """How gradient passes back through a use, as far as the records tell."""
    consumer, record = recording.document.ops[use.consumer], quantity.record(recording)
    if is_custom(consumer) and (consumer.grad or consumer.autograd_function):
        return "custom" if record.grad else "stop"
    if not (consumer.requires_grad and record.requires_grad):
        return "stop"
    return "flow" if consumer.grad else "unused"


def is_custom(op: OpRecord) -> bool:
    """Whether replay cannot give the op's derivative."""
    in_function = op.autograd_function not in ("", CHECKPOINT)
    return in_function or op.kind == "opaque" or bool(op.intervention)


def hands_on(recording: Recording, op: OpRecord) -> int | None:
    """The operand that autograd takes for the result itself, as after a write under `no_grad`."""
    if op.mutates is None:
        return op.aliases if op.returns_operand else None
    invocation = recording.invocations.get(op.index)
    hidden = invocation is not None and not invocation.grad_enabled and not op.autograd_function
    return op.mutates if hidden else None


def pull_back(
    recording: Recording, quantity: Quantity, use: Use, scale: float = 1
) -> torch.Tensor | None:
    """`scale` times the consumer's adjoint times its derivative, as a dense tensor.

    None if it has no derivative for this operand.
    """
    consumer = recording.document.ops[use.consumer]
    if is_custom(consumer):
        raise ValueUnavailableError(f"the backward of {consumer.label} cannot be replayed")
    arg = consumer.args[use.operand]
    adjoint = Quantity("op", use.consumer).adjoint(recording)
    adjoint = adjoint if scale == 1 else adjoint * scale
    if (same := hands_on(recording, consumer)) is not None:
        grad = adjoint if same == use.operand else None
    else:
        with torch.inference_mode(False), torch.enable_grad():
            operand = operand_value(recording, arg).detach().requires_grad_()
            result = replay(recording, consumer, {use.operand: operand})
            if not result.requires_grad:
                return None
            check_replayed(recording, consumer, result)
            [grad] = torch.autograd.grad(
                result, operand, adjoint.to(result.device), allow_unused=True
            )
    if grad is None:
        return None
    return _share(grad.to_dense(), arg, quantity) if arg.writes else grad.to_dense()


def _share(grad: torch.Tensor, arg: Arg, quantity: Quantity) -> torch.Tensor:
    """Each cell of an operand that was written through a view belongs to its last writer."""
    left = grad.flatten()
    for write in reversed(arg.writes):
        written, order = _addresses(write.target, grad.device).sort()
        read = _addresses(write.reader, grad.device)
        hit = torch.isin(read, written)
        if quantity == ("op", write.op):
            cells = order[torch.searchsorted(written, read[hit])]
            return (
                left.new_zeros(len(order)).index_add(0, cells, left[hit]).view(write.target.shape)
            )
        left = left.masked_fill(hit, 0)
    return left.view(grad.shape)


def _addresses(geometry: Geometry, device: torch.device) -> torch.Tensor:
    addresses = torch.tensor(geometry.offset, device=device)
    for size, stride in zip(geometry.shape, geometry.stride, strict=True):
        addresses = addresses[..., None] + torch.arange(size, device=device) * stride
    return addresses.flatten()


def _index_uses(recording: Recording) -> dict[Quantity, list[Use]]:
    uses: dict[Quantity, list[Use]] = {}
    for op in recording.document.ops:
        for position, arg in enumerate(op.args):
            if arg.is_tensor and op.kind not in ("output", "failed"):
                for read in {quantity_of(arg), *(Quantity("op", w.op) for w in arg.writes)}:
                    uses.setdefault(read, []).append(Use(op.index, position))
    return uses
