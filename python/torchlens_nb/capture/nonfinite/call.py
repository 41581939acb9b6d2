"""A call as the rules in `causes.py` see it: its arguments by name, and a cell of its result."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace

from torchlens_nb.capture.dataflow import Arguments, OpResult
from torchlens_nb.capture.nonfinite.reach import is_over_lists, own_operands
from torchlens_nb.ops.arguments import argument_names
from torchlens_nb.ops.table import canonical
from torchlens_nb.records.schema import Arg, OpRecord, Shape
from torchlens_nb.records.values import Slot
from torchlens_nb.rerun.invoke import invoke
from torchlens_nb.tensors.facts import value_of

# A call on more cells than this is not made again just to quote its true result.
MAX_WIDENED_CELLS = 1 << 24

_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)")


class SuspectOperand(NamedTuple):
    position: int
    value: torch.Tensor


def number_in(text: str) -> float:
    """The number that the text of an argument stands for. Raises `ValueError` for anything else."""
    if scalar := _NUMPY_SCALAR.fullmatch(text):
        text = scalar[1]
    flag = text.removeprefix("np.").removesuffix("_")
    return float(flag == "True") if flag in ("True", "False") else float(text)


def number_text(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number + 0.0:.6g}"


@dataclass
class SuspectCall:
    """A method that is asked for what the call does not have raises `LookupError`."""

    ops: list[OpRecord]
    op: OpRecord
    arguments: Arguments
    saved: Mapping[int, Slot]
    # For a call that returned: its result, the bad cell, and whether a mask reaches that cell.
    result: OpResult | None = None
    cell: Shape = ()
    from_mask: bool = False

    @property
    def func(self) -> str:
        """The same for the kernel that an optimizer runs over a list of weights."""
        return canonical(self.op.func.removeprefix("foreach_"))

    @property
    def is_nan(self) -> bool:
        return self.result is not None and bool(self.result.value[self.cell].isnan())

    @property
    def operands_were_finite(self) -> bool:
        """Whether the check has seen each operand. The bad cells that it saw did not reach here."""
        assert self.result is not None
        for position, tensor, binding in own_operands(self.result):
            if binding.op is not None and not binding.untracked:
                if self.ops[binding.op].check == "unchecked":
                    return False
            elif position == self.op.mutates:
                # The check of weights has looked at a parameter before this write.
                if not isinstance(tensor, torch.nn.Parameter):
                    return False
            elif not bool(value_of(tensor).isfinite().all()):
                return False
        literals = (arg.text for arg in self.op.args)
        return not any(text and re.search(r"\b(nan|inf)\b", text) for text in literals)

    def own_args(self) -> list[Arg]:
        if not (self.op.args and is_over_lists(self.op)):
            return list(self.op.args)
        item = f"[{self.op.result}]"
        return [arg for arg in self.op.args if arg.name[-1] != "]" or arg.name.endswith(item)]

    def arg(self, *names: str) -> tuple[int, Arg]:
        """The argument that has one of these names in torch's signature, and its position."""
        item = f"[{self.op.result}]" if self.op.args and is_over_lists(self.op) else ""
        for position, name in enumerate(argument_names(self.op)):
            if name.removesuffix(item) in names:
                return position, self.op.args[position]
        raise LookupError(names)

    def tensor(self, *names: str) -> SuspectOperand:
        return self._operand(self.arg(*names)[0])

    def number(self, *names: str, default: float | None = None) -> float:
        """A Python number, or the cell of a tensor that went into the bad cell."""
        try:
            position, arg = self.arg(*names)
        except LookupError:
            if default is None:
                raise
            return default
        if arg.is_tensor:
            return self.value_at_cell(self._operand(position))
        return number_in(arg.text or "")

    def floating_operands(self) -> list[SuspectOperand]:
        assert self.result is not None
        found = []
        for position, tensor, _ in own_operands(self.result):
            if tensor.is_floating_point() and tensor.numel():
                with suppress(LookupError):
                    found.append(self._operand(position))
        return found

    def at(self, operand: SuspectOperand) -> tuple[SuspectOperand, Shape]:
        """The operand with its cell that went into the bad cell, by the rules of broadcasting."""
        shape = operand.value.shape
        places = zip(self.cell[len(self.cell) - len(shape) :], shape, strict=True)
        return operand, tuple(0 if size == 1 else place for place, size in places)

    def value_at_cell(self, operand: SuspectOperand) -> float:
        return float(operand.value[self.at(operand)[1]])

    def result_in_wider_dtype(self) -> float | None:
        """The bad cell as it comes out with more range, if the call can be made again."""
        result, operands = self.result, self.arguments.operands
        if result is None or result.invocation is None or is_over_lists(self.op):
            return None
        if max(math.prod(self.op.shape or ()), *(t.numel() for _, t, _ in operands)) > (
            MAX_WIDENED_CELLS
        ):
            return None
        wide = torch.float32 if self.op.device.startswith("mps") else torch.float64

        def widened(position: int) -> torch.Tensor:
            value = self._operand(position).value
            return value.to(wide) if value.is_floating_point() else value

        with suppress(LookupError, RuntimeError):
            results = invoke(replace(result.invocation, autocast=None), widened)
            return float(results[self.op.result][self.cell])
        return None

    def _operand(self, position: int) -> SuspectOperand:
        """An operand that the call has overwritten is there only if its value was saved."""
        arg = self.op.args[position]
        if position != self.op.mutates:
            tensors = {at: tensor for at, tensor, _ in self.arguments.operands}
            return SuspectOperand(position, value_of(tensors[position]))
        if arg.op is None or arg.writes or self.saved[arg.op].missing:
            raise LookupError(position)
        return SuspectOperand(position, self.saved[arg.op].get())
