"""The rule `bad_targets`: the labels of a language model are not those that it should learn.

- They are shifted twice, and no loss of the step predicts the very next token.
- Padding counts in the loss. One target after each row's end is left alone, since it may be meant
  as the end token, and so is a loss that the loop goes on to weigh. Without a mask, the padding is
  a token that fills rows of several lengths to their end, and stands nowhere else.
- The pad token also ends each row and is attended to there, but is masked in every label. The model
  then never learns to stop.
"""

from collections.abc import Iterator

import torch

from torchlens_nb.ops.arguments import argument, literal
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Checkup, RunRule
from torchlens_nb.rules.training.tokens import TokenBatch, embedded_tokens, gap_in_tokens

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
        self._gap = self._gap and gap_in_tokens(checkup)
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


def _flaws(tokens: TokenBatch, predicts_next: bool) -> Iterator[Flaw]:
    counted = tokens.targets != tokens.loss.ignored
    if tokens.shift == 2 and not predicts_next:
        yield (
            "The labels are shifted twice",
            f"All {int(counted.sum()):,} targets are the token two positions on",
            "shift them once: transformers' models shift `labels` themselves",
            int(counted.sum()),
        )
    padding = _filling(tokens.ids) if tokens.padding is None else tokens.padding
    if tokens.shift != 1 or padding is None:
        return
    pad, length = int(tokens.ids[padding][0]), tokens.targets.shape[1]
    # Each of these predicts a pad from a pad.
    wasted = int((counted & padding[:, :length] & (tokens.targets == pad)).sum())
    weight = argument(tokens.loss.op, "weight")
    is_weighed = literal(tokens.loss.op, "reduction") == "'none'" or (weight and weight.is_tensor)
    if wasted >= FEWEST_PADS and not is_weighed:
        yield (
            "Padding counts in the loss",
            f"{wasted:,} of {int(counted.sum()):,} targets are the pad token {pad}, after a pad",
            f"set the labels of the padding to {tokens.loss.ignored}",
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


def _filling(ids: torch.Tensor) -> torch.Tensor | None:
    is_pad = ids == ids[:, -1].mode().values
    is_suffix = (is_pad.int().diff(dim=1) >= 0).all() and not is_pad[:, 0].any()
    has_lengths = len(is_pad.sum(1).unique()) > 2
    return is_pad if is_suffix and has_lengths else None
