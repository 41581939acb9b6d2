"""The rule `validation_nan`: a trained model gave NaN or +inf where no backward pass followed.

The weights are not harmed, so the run goes on. But its metrics mean nothing, and so does any choice
of a best checkpoint. An output of -inf is a mask, and is left alone.
"""

from torchlens_nb.analysis.health import describe_place, verdict_of
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Evaluation, RunRule

RULE = define(
    "validation_nan",
    "run",
    "The model's output or loss is not finite in validation",
    "check the validation data, and the running statistics that only eval mode uses",
    order=1,
)


@RULE.implement
class ValidationNan(RunRule):
    _is_said = False

    def evaluated(self, evaluation: Evaluation) -> None:
        if self._is_said or not evaluation.bad_calls:
            return
        self._is_said, trace = True, self.run.trace(evaluation)
        calls = counted(evaluation.calls, "call")
        evidence = (
            f"It was so in {evaluation.bad_calls:,} of {calls} after step {evaluation.step:,}"
        )
        fields = {"place": str(evaluation.place), "evidence": evidence}
        if trace is not None and (first := verdict_of(trace).first_bad) is not None:
            op = trace.document.ops[first]
            place = describe_place(trace, op) if op.kind != "input" else fields["place"]
            fields = {"place": place, "evidence": f"{evidence}. {verdict_of(trace).headline}"}
        else:
            trace = first = None
        numbers = {"bad_calls": evaluation.bad_calls, "calls": evaluation.calls}
        found = RULE.finding(**fields, numbers=numbers, op=first, step=evaluation.step)
        self.run.report(found, trace)
