"""The rule `train_mode` of a run: validation runs with dropout or batch statistics active.

The scores are then noisy, and batch norms learn from the validation data. Only calls whose outputs
meet a loss function or a test for equality count. So a policy that acts, a generator that draws
samples and a model that makes its own targets are left alone.

`F.dropout` stays on in eval mode unless it is told otherwise. So the first validation that draws
random numbers is traced. A line that passes `training` has chosen it, as Tacotron's prenet does.
"""

from msgspec.structs import replace

from torchlens_nb.analysis.trends import layer_name
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.trace.train_mode import train_mode
from torchlens_nb.rules.training.observed import Evaluation, RunRule

RULE = define(
    "train_mode",
    "run",
    "Validation runs in train mode",
    "call model.eval() before the validation, and model.train() after it",
    order=20,
)


@RULE.implement
class TrainMode(RunRule):
    _is_said = _has_traced = False

    def evaluated(self, evaluation: Evaluation) -> None:
        if not evaluation.is_scored or self.run.has_moving_target:
            return
        if evaluation.active_module and not self._is_said:
            self._is_said = True
            self._report_module(evaluation)
        elif evaluation.draws_in_eval_mode and not self._has_traced:
            self._has_traced = True
            self._report_functions(evaluation)

    def _report_functions(self, evaluation: Evaluation) -> None:
        if (trace := self.run.trace(evaluation)) is None:
            return
        for found in train_mode(Inspection(trace, None)):
            source = None if found.op is None else trace.document.ops[found.op].source
            if source is not None and "training" not in source.text:
                self.run.report(replace(found, step=evaluation.step), trace)

    def _report_module(self, evaluation: Evaluation) -> None:
        layer = layer_name(evaluation.active_module, evaluation.active_type)
        calls = counted(evaluation.calls, "call")
        found = RULE.finding(
            place=str(evaluation.place),
            evidence=f"{layer} was active in {calls} after step {evaluation.step:,}",
            numbers={"calls": evaluation.calls},
            module=evaluation.active_module,
            step=evaluation.step,
        )
        self.run.report(found, self.run.trace(evaluation))
