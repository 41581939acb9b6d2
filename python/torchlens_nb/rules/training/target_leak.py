"""The rule `target_leak`: each target stands in the input at the position that predicts it.

The model then learns to copy. An autoencoder is meant to, and a masked language model hides its
targets, so the finding needs an experiment as well: a change of one token must move later outputs
and no earlier ones, as it does in a model that predicts the next token. It must also move its own,
which it does not where the model shifts the labels into its decoder, as T5 does.
"""

from torchlens_nb.analysis.propagate import propagate
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Checkup, RunRule
from torchlens_nb.rules.training.tokens import TokenBatch, embedded_tokens, gap_in_tokens

RULE = define(
    "target_leak",
    "run",
    "Each target is the input token at its own position",
    "shift the targets by one, so that each position predicts the next token",
    order=6,
)


@RULE.implement
class TargetLeak(RunRule):
    _gap = "the run had no checkup"

    def checked_up(self, checkup: Checkup) -> None:
        found = checkup.memo(embedded_tokens)
        self._gap = self._gap and gap_in_tokens(checkup)
        for tokens in (it for it in found or () if it.shift == 0):
            try:
                if not _is_causal(checkup, tokens):
                    continue
            except ValueUnavailableError:
                self._gap = "the step could not be computed again"
                continue
            count = int(tokens.loss.counted.sum())
            evidence = f"{tokens.agreement(0):.0%} of {count:,} targets equal their input token"
            self.run.report(
                checkup.look.finding(RULE, ops=[tokens.loss.op], evidence=evidence, targets=count)
            )

    def not_checked(self) -> str:
        return self._gap


def _is_causal(checkup: Checkup, tokens: TokenBatch) -> bool:
    recording, scores = checkup.look.recording, checkup.look.operand(tokens.loss.op)
    rows, length = tokens.targets.shape
    if scores is None or length < 3:
        return False
    ids, middle = recording.slot("op", tokens.source.index).get().clone(), length // 2
    least, greatest = tokens.ids.min().item(), tokens.ids.max().item()
    cells = ids.select(tokens.axis, middle)
    cells.copy_((cells == greatest) * (least - greatest) + greatest)
    changed = propagate(recording, {tokens.source.index: ids}, only=[scores.index])
    moved = changed.slot("op", scores.index).get() != recording.slot("op", scores.index).get()
    shape = (rows, length) if tokens.axis else (length, rows)
    by_position = moved.any(1).reshape(shape).any(1 - tokens.axis)
    before, own, after = by_position[:middle], by_position[middle], by_position[middle + 1 :]
    return bool(own and after.any() and not before.any())
