"""Compares the gradients of paired ops and parameters, in the order of the backward pass."""

import math
from collections import Counter

from torchlens_nb.analysis.matching.changes import Change
from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.arrangement import Alignment
from torchlens_nb.questions.compare.outcome import Diff, aligned
from torchlens_nb.questions.compare.params import ParamPair, pair_unpaired, unpaired
from torchlens_nb.questions.compare.values import (
    DEFAULT_RTOL,
    NOISE_SHARE,
    Error,
    Tolerance,
    default_rtols,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, ParamRecord
from torchlens_nb.records.values import ValueKind
from torchlens_nb.records.wording import counted, listed

# A gradient that is zero on paper, such as that of a bias before a norm, holds only rounding error.
# It is known by being this share of the tolerance, or less, beside the gradient that it came from.
_ROUNDING_SHARE = 0.1
# A few rows hold most of a gradient, so in half precision their rounding outgrows the default
# `atol`. It is widened by this factor for a gradient that agrees as a whole.
_HEAVY_TAIL = 8

Record = OpRecord | ParamRecord


class Gradients:
    def __init__(self, found: Diff, tolerance: Tolerance) -> None:
        self.found = found
        # A gradient has passed through the whole model, so the coarsest float anywhere counts.
        coarsest = max(max(default_rtols(Side(side)), default=0.0) for _, side in found.sides())
        self.rtol, self.atol = tolerance.given(coarsest)
        self.is_default = tolerance.is_default
        self.skipped: Counter[str] = Counter()
        self.negligible = 0
        # Whether the runs make the same calls, and have identical numbers up to this gradient.
        self.is_identical = found.match == "structure" and not (
            found.records or found.skipped or any(error.max_abs for error in found.errors.values())
        )

    def check(
        self, kind: ValueKind, a: int, b: int, alignment: Alignment | None, readers: list[int]
    ) -> Error | str | None:
        """The error; or in words how the gradients differ; or None when nothing can be said."""
        before, after = self.found.before, self.found.after
        old, new = _record(before, kind, a), _record(after, kind, b)
        if not (old.grad and new.grad):
            only = old.grad or new.grad
            if only is None or (only.norm == 0 and not only.nonfinite):
                return None
            return f"no gradient reaches it in {'after' if old.grad else 'before'}"
        try:
            cells = aligned(before.slot(kind, a), after.slot(kind, b), alignment)
        except ValueUnavailableError as reason:
            was, now = old.grad.norm, new.grad.norm
            if was is not None and now is not None and self._norms_differ(was, now, new):
                return f"its norm went from {was:.5g} to {now:.5g}"
            self.skipped[str(reason)] += 1
            return None
        if cells.before.shape != cells.after.shape:
            return None
        error = cells.measure(self.rtol, self.atol)
        coarse = self.atol is None and self.rtol > DEFAULT_RTOL["float32"]
        if error.differing and coarse and error.relative <= self.rtol:
            error = cells.measure(self.rtol, _HEAVY_TAIL * error.atol)
        if self.is_identical and error.max_abs:
            # It inherits no rounding, so only another order of summation can excuse its error.
            self.is_identical, noise = kind == "param_grad", NOISE_SHARE * self.rtol
            if self.is_default and error.relative > noise and not error.differing:
                error = cells.measure(noise / 2, None)
        if error.differing and self._is_rounding(old, new, readers):
            self.negligible += 1
            return None
        return error

    def _is_rounding(self, old: Record, new: Record, readers: list[int]) -> bool:
        ops = [self.found.after.document.ops[reader] for reader in readers]
        if isinstance(new, ParamRecord) and len(new.shape) == 1 and norm_of(old) and norm_of(new):
            # A bias sums the gradient of every row, and their rounding errors with it.
            share = 2 * _ROUNDING_SHARE * min(self.rtol, DEFAULT_RTOL["bfloat16"])
            return max(norm_of(old), norm_of(new)) <= share * max(map(norm_of, ops), default=0.0)
        share = _ROUNDING_SHARE * min(self.rtol, DEFAULT_RTOL["float16"])
        return max(_rms(old), _rms(new)) <= share * max(map(_rms, ops), default=0.0)

    def check_unpaired(self, params: list[ParamPair]) -> None:
        """Weights that one run fuses and the other splits have the same norm in all."""
        sides = self.found.before, self.found.after
        old, new = (
            [side.document.params[at] for at in left]
            for side, left in zip(sides, unpaired(self.found, params), strict=True)
        )
        was, now = (math.hypot(*map(norm_of, records)) for records in (old, new))
        names = listed((record.address for record in new or old), 3)
        lacking = [
            [record.address for record in records if not record.grad] for records in (old, new)
        ]
        if was and now and bool(lacking[0]) != bool(lacking[1]):
            name, first = "after" if lacking[1] else "before", (lacking[0] or lacking[1])[0]
            self.found.caveats.append(
                f"No gradient reaches {first} in {name}, and it has no partner."
            )
        elif abs(now - was) > 2 * max(self.rtol, 1e-5) * was:
            self.found.caveats.append(
                f"The gradients of {names} have no partner of their shape, "
                f"and their norm in all went from {was:.6g} to {now:.6g}."
            )
        elif was:
            self.found.notices.append(f"The gradients of {names} are compared by norm alone.")

    def note_left_out(self) -> None:
        for reason, number in self.skipped.most_common():
            self.found.caveats.append(f"Not compared, {counted(number, 'gradient')}: {reason}.")
        if self.negligible:
            number = self.negligible
            self.found.notices.append(
                f"Left out, as mere rounding error: {counted(number, 'gradient')}."
            )

    def _norms_differ(self, old: float, new: float, record: Record) -> bool:
        slack = (self.atol or 0.0) * math.sqrt(math.prod(record.shape or ()))
        return abs(new - old) > slack + 2 * max(self.rtol, 1e-5) * old


def compare_gradients(found: Diff, params: list[ParamPair], tolerance: Tolerance) -> None:
    """Adds the errors, the records and the findings. The headline is left to the caller."""
    gradients = Gradients(found, tolerance)
    ops, old_ops = found.after.document.ops, found.before.document.ops
    compared: set[int] = set()
    differing: dict[int, str] = {}
    for b, a in reversed(found.pairs.items()):
        same_size = math.prod(ops[b].shape or ()) == math.prod(old_ops[a].shape or ())
        if same_size and (b in found.errors or not ops[b].placements):
            alignment, readers = found.alignments.get(b), found.after.children[b]
            if (result := gradients.check("op_grad", a, b, alignment, readers)) is not None:
                compared.add(b)
                if isinstance(result, Error):
                    found.gradient_errors[b] = result
                if isinstance(result, str) or result.differing:
                    differing[b] = str(result)
    differing, found.gradient_errors = (
        dict(reversed(differing.items())),
        dict(reversed(found.gradient_errors.items())),
    )
    spoiled: dict[int, str] = {}
    records = []
    params = [*params, *pair_unpaired(found, params, gradients.rtol)]
    if found.match == "values" and found.first_divergence is None:
        gradients.check_unpaired(params)
    for a, b, reader, alignment in params:
        result = gradients.check("param_grad", a, b, alignment, [reader])
        if isinstance(result, str) or (result and result.differing):
            address = found.after.document.params[b].address
            spoiled.setdefault(reader, f"{address}: {result}")
            partner = [old_ops[found.pairs[reader]].label] if reader in found.pairs else []
            labels = partner, [ops[reader].label]
            records.append(Change("observation", "gradient", address, str(result), *labels))
    if found.match == "values":
        lasting = _lasting(ops, compared, differing, spoiled)
        for passing in differing.keys() - lasting.keys():
            found.gradient_errors.pop(passing, None)
        differing = lasting
    gradients.note_left_out()
    if differing:
        labels = (
            [old_ops[found.pairs[b]].label for b in differing],
            [ops[b].label for b in differing],
        )
        records.insert(0, Change("observation", "gradient", "results", "differ", *labels))
    # Once the values differ, so does nearly every gradient, and a list of them tells nothing.
    if found.first_divergence is None:
        found.records += records
    if (first := max((*differing, *spoiled), default=None)) is not None:
        found.first_gradient_divergence = first
        text = f"first differ, going backward, at {describe_place(found.after, ops[first])}; "
        if first in differing:
            found.findings["gradients"] = (
                f"{text}{differing[first]}. {_cause(found, first)}".strip()
            )
        else:
            own = "its own agrees, but not that of" if first in compared else "that of"
            found.findings["gradients"] = f"{text}{own} {spoiled[first]}"
    elif found.gradient_errors:
        worst = max(error.relative for error in found.gradient_errors.values())
        text = f"agree at {counted(len(found.gradient_errors), 'op')}"
        found.findings["gradients"] = f"{text}, with a relative error of at most {worst:.3g}"


def _lasting(
    ops: list[OpRecord], compared: set[int], differing: dict[int, str], spoiled: dict[int, str]
) -> dict[int, str]:
    """The differences that last to a leaf. Right models may use equal values differently."""
    lasts: dict[int, bool] = {}
    for op in ops:
        upstream = [lasts[parent] for parent in op.parents if parent in lasts]
        if op.index in compared:
            reaches = not upstream or any(upstream) or op.index in spoiled
            lasts[op.index] = op.index in differing and reaches
        elif upstream:
            lasts[op.index] = any(upstream)
    return {index: text for index, text in differing.items() if lasts[index]}


def _cause(found: Diff, index: int) -> str:
    ops = found.after.document.ops
    old, new = _rms(found.before.document.ops[found.pairs[index]]), _rms(ops[index])
    size = f"Its norm is {new / old:.3g} times that in before. " if old and new else ""
    readers = [ops[child] for child in found.after.children[index] if ops[child].kind != "output"]
    names = dict.fromkeys(op.autograd_function or describe_place(found.after, op) for op in readers)
    return size + f"It comes from the backward of {' and '.join([*names][:2])}." * bool(names)


def _record(recording: Recording, kind: ValueKind, index: int) -> Record:
    return recording.document.ops[index] if kind == "op_grad" else recording.document.params[index]


def norm_of(record: Record) -> float:
    return (record.grad and record.grad.norm) or 0.0


def _rms(record: Record) -> float:
    return norm_of(record) / math.sqrt(math.prod(record.shape or ()) or 1)
