"""The rule `train_mode` of a run: validation runs with dropout or batch statistics active.

The scores are then noisy, and batch norms learn from the validation data. Only calls whose outputs
meet a loss function or a test for equality count. So a policy that acts, a generator that draws
samples and a model that makes its own targets are left alone.
"""

from torchlens_nb.analysis.trends import layer_name
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.registry import define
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
    _is_said = False

    def evaluated(self, evaluation: Evaluation) -> None:
        if self._is_said or not (evaluation.is_scored and evaluation.active_module):
            return
        if self.run.has_moving_target:
            return
        self._is_said = True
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
