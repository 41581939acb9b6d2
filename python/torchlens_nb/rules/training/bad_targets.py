"""The rule `bad_targets`: the labels of a language model are not those that it should learn.

- They are shifted twice, and no loss of the step predicts the very next token.
- Padding counts in the loss. One target after each row's end is left alone, since it may be meant
  as the end token.
- The pad token also ends each row and is attended to there, but is masked in every label. The model
  then never learns to stop.
"""

from collections.abc import Iterator

import torch

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.losses import NO_VALUES
from torchlens_nb.rules.training.observed import Checkup, RunRule
from torchlens_nb.rules.training.tokens import Tokens, embedded_tokens

RULE = define(
    "bad_targets",
    "run",
    "The labels are not those that the model should learn",
    "print the tokens and the labels of one row side by side",
    order=6,
)
FEWEST_PADS = 4
# What is wrong, the evidence, what to try, and the number of targets that it concerns.
Flaw = tuple[str, str, str, int]


@RULE.implement
class BadTargets(RunRule):
    _gap = "the run had no checkup"

    def checked_up(self, checkup: Checkup) -> None:
        found = checkup.memo(embedded_tokens)
        self._gap = NO_VALUES if found is None and self._gap else ""
        predicts_next = any(it.shift == 1 for it in found or ())
        for tokens in found or ():
            for what, evidence, advice, count in _flaws(tokens, predicts_next):
                self.run.report(
                    checkup.look.finding(
                        RULE,
                        what,
                        ops=[tokens.loss.op],
                        evidence=evidence,
                        advice=advice,
                        targets=count,
                    )
                )

    def not_checked(self) -> str:
        return self._gap


def _flaws(tokens: Tokens, predicts_next: bool) -> Iterator[Flaw]:
    counted = tokens.targets != tokens.loss.ignored
    if tokens.shift == 2 and not predicts_next:
        yield (
            "The labels are shifted twice",
            f"All {int(counted.sum()):,} targets are the token two positions on",
            "shift them once: transformers' models shift `labels` themselves",
            int(counted.sum()),
        )
    if tokens.shift != 1 or (padding := tokens.padding) is None:
        return
    pad, length = int(tokens.ids[padding][0]), tokens.targets.shape[1]
    # Each of these predicts a pad from a pad.
    wasted = int((counted & padding[:, :length] & (tokens.targets == pad)).sum())
    if wasted >= FEWEST_PADS:
        yield (
            "Padding counts in the loss",
            f"{wasted:,} of {int(counted.sum()):,} targets are the pad token at a masked position",
            f"set the labels to {tokens.loss.ignored} wherever the attention mask is 0",
            wasted,
        )
    last = (torch.arange(padding.shape[1]) * ~padding).argmax(1, keepdim=True)
    ended = int((tokens.ids.gather(1, last) == pad).sum())
    if ended >= max(2, len(last) / 2) and not (tokens.targets == pad).any():
        yield (
            "The end token is masked in every label, because it is also the pad token",
            f"It ends {ended:,} of {len(last):,} rows and is attended to there, and is never a "
            "target",
            "mask the labels by the attention mask and not by the token, or give the tokenizer a "
            "pad token of its own",
            ended,
        )
