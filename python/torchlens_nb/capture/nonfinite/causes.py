"""Why a call made a NaN or an infinity, or raised: one registry of rules, by function.

A rule runs during capture, while the operands are at hand, so it needs no saved value. It tests
its claim against them and gives None when the claim does not hold. The `text` of a reason never
quotes a value. Values go in `evidence`, which shared files leave out.
"""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch

from torchlens_nb.capture.dataflow import Arguments, OpResult
from torchlens_nb.capture.devices.asserts import RANGE_RULES, ranges_of
from torchlens_nb.capture.nonfinite.call import SuspectCall, SuspectOperand, number_text
from torchlens_nb.capture.nonfinite.cells import find_cell, first_cell
from torchlens_nb.ops.table import (
    AFFINE,
    ARITHMETIC,
    ATTENTION,
    CONVOLUTIONS,
    FLOAT_CASTS,
    NORMS,
    PRODUCTS,
    TOTALS,
    Functions,
    functions,
)
from torchlens_nb.records.recording import Operand
from torchlens_nb.records.schema import OpRecord, Reason, Shape
from torchlens_nb.records.values import Slot
from torchlens_nb.rerun.invoke import substitute
from torchlens_nb.tensors.facts import value_of

Rule = Callable[[SuspectCall], Reason | None]
Registry = list[tuple[Functions, Rule]]

# The rules of each function are tried in the order in which they are defined.
BAD_CELL_RULES: Registry = []
FAILURE_RULES: Registry = []

# How many ops back from a zero to look for the small number that was meant to prevent it.
_EPS_DISTANCE = 4
# torch checks shapes and dtypes before values, so a call with a bad value may fail for those.
_ABOUT_VALUES = re.compile(
    r"out of (range|bounds)|Class values must|between 0 and 1|ZeroDivision|index.* >= ?0|"
    r"to be (between|in range)|valid range",
    re.IGNORECASE,
)


def reason_for_bad_cell(
    ops: list[OpRecord], saved: Mapping[int, Slot], result: OpResult, cell: Shape, from_mask: bool
) -> Reason | None:
    """Why this cell of the result is not finite, although no known bad cell reaches it."""
    call = SuspectCall(ops, result.op, result.arguments, saved, result, cell, from_mask)
    return _first_reason(BAD_CELL_RULES, call)


def reason_for_failure(
    ops: list[OpRecord], op: OpRecord, arguments: Arguments, error: BaseException
) -> Reason | None:
    if not _ABOUT_VALUES.search(str(error)):
        return None
    return _first_reason(FAILURE_RULES, SuspectCall(ops, op, arguments, {}))


def _first_reason(rules: Registry, call: SuspectCall) -> Reason | None:
    for funcs, rule in rules:
        # A rule meets every form of call: arguments that are missing or of another kind, tensors
        # without values, a device that an error has made unusable. It then has nothing to say.
        with suppress(LookupError, RuntimeError, TypeError, ValueError):
            if call.func in funcs and (reason := rule(call)):
                return reason
    return None


def _rule(registry: Registry, funcs: str | Functions) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        registry.append((functions(funcs) if isinstance(funcs, str) else funcs, rule))
        return rule

    return register


def _because(text: str, operand: SuspectOperand, cell: Shape, remark: str = "") -> Reason:
    evidence = f"is {number_text(operand.value[cell].item())}{remark}"
    return Reason(text, operand.position, cell, evidence)


def _because_of_zero(text: str, call: SuspectCall, operand: SuspectOperand) -> Reason:
    """A zero often has a cause of its own: an eps that is too small for the dtype."""
    if lost := _lost_eps(call, operand):
        eps, dtype = lost
        remark = f"; the eps in it is {eps:g}"
        return _because(f"{text}, because eps is zero in {dtype}", *call.at(operand), remark)
    return _because(text, *call.at(operand))


def _lost_eps(call: SuspectCall, operand: SuspectOperand) -> tuple[float, str] | None:
    level = [call.op.args[operand.position].op]
    for _ in range(_EPS_DISTANCE):
        makers = [
            SuspectCall(call.ops, call.ops[at], Arguments(), {}) for at in level if at is not None
        ]
        for maker in makers:
            if maker.func in ("add", "clamp", "clamp_min"):
                with suppress(LookupError, ValueError):
                    eps = maker.number("other", "min")
                    # Only in an optimizer's update is an added zero sure to be meant as an eps.
                    if (eps or call.func == "addcdiv") and _is_zero_in(eps, maker.op.dtype):
                        return eps, maker.op.dtype
        level = [arg.op for maker in makers for arg in maker.own_args()]
    return None


def _is_zero_in(number: float, dtype: str) -> bool:
    return number >= 0 and not torch.tensor(number, dtype=getattr(torch, dtype), device="cpu")


@_rule(BAD_CELL_RULES, "normalize cosine_similarity")
def _eps_argument(call: SuspectCall) -> Reason | None:
    eps, dtype = call.number("eps", default=1e-8), call.op.dtype
    if not (call.is_nan and call.operands_were_finite and _is_zero_in(eps, dtype)):
        return None
    text = f"division by a norm of zero, because eps is zero in {dtype}"
    return Reason(text, evidence=f"eps is {eps:g}")


@_rule(BAD_CELL_RULES, "layer_norm group_norm rms_norm fused_adam fused_adamw fused_adagrad")
def _no_eps(call: SuspectCall) -> Reason | None:
    """These kernels add their eps in float32, so it is lost only if it is zero there."""
    eps = call.number("eps")
    if not (call.is_nan and call.operands_were_finite and _is_zero_in(eps, "float32")):
        return None
    return Reason("division by zero, because eps is zero", evidence=f"eps is {eps:g}")


@_rule(BAD_CELL_RULES, "kl_div")
def _negative_probability(call: SuspectCall) -> Reason | None:
    target = call.tensor("target")
    cell = find_cell(target.value, lambda block: block < 0)
    if cell is None or call.number("log_target", default=0):
        return None
    return _because("the logarithm of a negative target; is log_target=True meant?", target, cell)


@_rule(BAD_CELL_RULES, "log log2 log10 log1p xlogy")
def _logarithm(call: SuspectCall) -> Reason | None:
    operand = call.tensor("other" if call.func == "xlogy" else "input")
    number = call.value_at_cell(operand) + (call.func == "log1p")
    if number < 0:
        return _because("the logarithm of a negative number", *call.at(operand))
    return _because_of_zero("the logarithm of zero", call, operand) if number == 0 else None


@_rule(BAD_CELL_RULES, "sqrt rsqrt")
def _root(call: SuspectCall) -> Reason | None:
    operand = call.tensor("input")
    number = call.value_at_cell(operand)
    if number < 0:
        return _because("the square root of a negative number", *call.at(operand))
    return _because_of_zero("division by the root of zero", call, operand) if number == 0 else None


@_rule(BAD_CELL_RULES, "log log2 log10 sqrt rsqrt")
def _overwritten_operand(call: SuspectCall) -> Reason | None:
    """An in-place call has destroyed its operand, but only one kind of number gives its result."""
    if call.op.mutates is None or not call.operands_were_finite:
        return None
    name = "square root" if "sqrt" in call.func else "logarithm"
    return Reason(f"the {name} of {'a negative number' if call.is_nan else 'zero'}")


@_rule(BAD_CELL_RULES, "pow float_power")
def _power(call: SuspectCall) -> Reason | None:
    base, exponent = call.number("input"), call.number("exponent")
    if not (base < 0 and exponent % 1) and not (base == 0 and exponent < 0):
        return None
    text = "a negative number to a fractional power" if base else "zero to a negative power"
    if not call.arg("input")[1].is_tensor:
        return _because(text, *call.at(call.tensor("exponent")))
    operand = call.tensor("input")
    return _because(text, *call.at(operand)) if base else _because_of_zero(text, call, operand)


@_rule(BAD_CELL_RULES, "div floor_divide remainder fmod reciprocal addcdiv")
def _division(call: SuspectCall) -> Reason | None:
    name = _divisor(call)
    if call.number(name) != 0:
        return None
    if not call.arg(name)[1].is_tensor:
        return Reason("division by zero", evidence="the divisor is the Python number 0")
    return _because_of_zero("division by zero", call, call.tensor(name))


def _divisor(call: SuspectCall) -> str:
    return {"reciprocal": "input", "addcdiv": "tensor2"}.get(call.func, "other")


_DOMAINS = {
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1, 1)),
    "acosh": (1, math.inf),
    "logit": (0, 1),
}


@_rule(BAD_CELL_RULES, " ".join(_DOMAINS))
def _domain(call: SuspectCall) -> Reason | None:
    operand, (least, greatest) = call.tensor("input"), _DOMAINS[call.func]
    if least < call.value_at_cell(operand) < greatest:
        return None
    where = "outside" if call.is_nan else "at an end of"
    text = f"a number {where} the domain of {call.func}, which is {least} to {greatest}"
    return _because(text, *call.at(operand))


@_rule(BAD_CELL_RULES, "batch_norm instance_norm")
def _negative_variance(call: SuspectCall) -> Reason | None:
    variance, cell = call.tensor("running_var"), (call.cell[1],)
    if call.number("training", "use_input_stats") or variance.value[cell] >= 0:
        return None
    return _because("the square root of a negative variance", variance, cell)


@_rule(BAD_CELL_RULES, "cross_entropy nll_loss")
def _no_label(call: SuspectCall) -> Reason | None:
    labels, ignored = call.tensor("target"), call.number("ignore_index", default=-100)
    if not labels.value.numel():
        return Reason("the batch is empty, so the mean is 0 / 0")
    if labels.value.is_floating_point():
        return None
    if bool((labels.value == ignored).all()):
        evidence = f"holds only {ignored:.0f}, the ignore_index"
        return Reason("every label is ignored, so the mean is 0 / 0", labels.position, (), evidence)
    weights = call.tensor("weight").value
    if not bool(weights[labels.value[labels.value != ignored]].any()):
        return Reason("the class of every label has the weight zero, so the mean is 0 / 0")
    return None


@_rule(BAD_CELL_RULES, "mean var std var_mean std_mean mse_loss l1_loss smooth_l1_loss huber_loss")
@_rule(BAD_CELL_RULES, "binary_cross_entropy binary_cross_entropy_with_logits")
def _too_few_cells(call: SuspectCall) -> Reason | None:
    operand = call.tensor("input")
    if not operand.value.numel():
        return Reason("the mean of an empty tensor is 0 / 0", operand.position, (), "has no cells")
    count = operand.value.numel() // math.prod(call.op.shape or ())
    if call.func[:3] not in ("var", "std") or count > call.number("correction", default=1):
        return None
    if count == 1:
        return Reason("the sample variance of a single number is 0 / 0")
    return Reason("division by zero, because the correction leaves no degrees of freedom")


_OF_ONE_CELL = ARITHMETIC | functions(
    "exp exp2 expm1 sinh cosh square pow addcmul addcdiv reciprocal lerp"
)
_CASTS = FLOAT_CASTS | functions("copy")
# These go wrong in other ways too, so only a finite result in a wider dtype shows an overflow.
_OF_SEVERAL_STEPS = NORMS | ATTENTION
_OF_MANY_CELLS = (
    _OF_SEVERAL_STEPS
    | PRODUCTS
    | AFFINE
    | CONVOLUTIONS
    | TOTALS
    | functions("cumsum prod cumprod var mse_loss")
)


@_rule(BAD_CELL_RULES, _OF_ONE_CELL | _CASTS | _OF_MANY_CELLS)
def _overflow(call: SuspectCall) -> Reason | None:
    """From finite operands, overflow is the only way that is left for these to go wrong."""
    if call.from_mask or not call.operands_were_finite:
        return None
    dtype = call.op.dtype
    limit = torch.finfo(getattr(torch, dtype)).max
    exact = call.result_in_wider_dtype() if call.func not in _CASTS else None
    if exact is not None and math.isnan(exact):
        return None
    is_shown = exact is not None and math.isfinite(exact)
    if not is_shown and (call.func in _OF_SEVERAL_STEPS or _may_divide_by_zero(call)):
        return None
    if exact is None and call.is_nan and call.func in _OF_ONE_CELL:
        return None
    remark = f"; {dtype} holds at most {number_text(limit)}"
    if exact is not None and limit < abs(exact) < math.inf:
        remark = f", and the result would be {number_text(exact)}{remark}"
    text = f"overflow in {dtype}"
    if call.func in _OF_MANY_CELLS:
        cells = [(each, each.value.abs()) for each in call.floating_operands()]
        largest = [(each, first_cell(sizes == sizes.max())) for each, sizes in cells]
    else:
        largest = [call.at(each) for each in call.floating_operands()]
    if not largest:
        return Reason(text, evidence=remark.removeprefix("; ").removeprefix(", and "))
    operand, cell = max(largest, key=lambda pair: abs(pair[0].value[pair[1]].item()))
    return _because(text, operand, cell, remark)


def _may_divide_by_zero(call: SuspectCall) -> bool:
    """The rules above have found any zero, unless the call has overwritten it."""
    try:
        if call.func in ("div", "reciprocal", "addcdiv"):
            call.number(_divisor(call))
        elif call.func == "pow" and call.number("exponent") < 0:
            call.number("input")
    except LookupError:
        return True
    return False


@_rule(FAILURE_RULES, " ".join(RANGE_RULES))
def _out_of_range(call: SuspectCall) -> Reason | None:
    given = [SuspectOperand(at, value_of(tensor)) for at, tensor, _ in call.arguments.operands]
    values, template = iter(given), (call.arguments.args, call.arguments.kwargs)
    args, kwargs = substitute(template, lambda _: next(values).value, Operand | torch.Tensor)
    for valid in ranges_of(call.op.func, args, kwargs):
        if (cell := find_cell(valid.operand, valid.outside)) is None:
            continue
        ends = f"{valid.least} to {valid.greatest}"
        text = f"an index is out of range: {valid.what}"
        if valid.operand.is_floating_point():
            text = f"a probability is outside {ends}"
        elif valid.least <= valid.greatest < math.inf:
            text += f", so the range is {ends}"
        for operand in given:
            if operand.value is valid.operand:
                return _because(text, operand, cell)
        return Reason(text, evidence=f"the index is {valid.operand[cell].item()}")
    return None


@_rule(FAILURE_RULES, "div floor_divide remainder fmod")
def _integer_division(call: SuspectCall) -> Reason | None:
    divisor = call.tensor("other")
    cell = find_cell(divisor.value, lambda block: block == 0)
    return None if cell is None else _because("integer division by zero", divisor, cell)
