"""What to try about a fault. Findings bring their own advice."""

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.wording import is_gradient
from torchlens_nb.records.recording import Recording

# The first entry whose words are in the reason of the op applies.
_BY_REASON = {
    "because eps": "raise eps, or compute this op in float32",
    "negative target": "pass probabilities as the target, or set log_target=True",
    "logarithm": "keep the operand above zero, as with clamp(min=eps); for the logarithm of a "
    "softmax or a sigmoid, use log_softmax or logsigmoid",
    "root of": "keep the operand above zero, as with clamp(min=eps)",
    "the domain of": "clamp the operand to just inside that domain",
    "0 / 0": "leave out such a batch, or take a sum and divide it by a count of at least 1",
    "division by": "keep the divisor away from zero, as by adding a small eps",
    "overflow in float16": "compute this op in bfloat16 or float32",
    "overflow": "follow the large operand back, with the explorer's Activation size overlay",
    "index is out of range": "check that the indices and the size agree, as a tokenizer and its "
    "embedding or the labels and the head must",
}


def advice_on_fault(recording: Recording) -> str:
    """Empty when there is no fault, or when nothing is known that would help."""
    document, verdict = recording.document, verdict_of(recording)
    index = document.failure.op if document.failure else verdict.first_bad
    if index is None or (op := document.ops[index]).intervention:
        return ""
    if verdict.cause and not document.failure:
        param = document.params[verdict.cause.param]
        if param.kind == "constant" and not is_gradient(param):
            return "it was bad before this op, so trace the code that made it"
        return "it was bad before this op; in training, tl.watch() finds the step that spoils it"
    if op.kind == "input" and op.nonfinite:
        return "check the data, or record the code that made this input with tl.record"
    reason = op.reason.text if op.reason else ""
    return next((advice for words, advice in _BY_REASON.items() if words in reason), "")
