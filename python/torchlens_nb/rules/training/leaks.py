"""The leaks of `tl.check`, looked for in a checkup, with what the step itself says of its axes.

Targets that are the input shifted by one mean a causal model and show its axis of positions, and a
mask marks its padding. In any other step the rows are tried only if a DataLoader made them. Each
search costs a few forward passes, so it is made in the first checkup and then only in late ones,
when layers that began at zero let their inputs through.
"""

from torchlens_nb.rules.leaks.in_step import leaks_in_step
from torchlens_nb.rules.training.observed import Checkup, RunRule, WatchedRun
from torchlens_nb.rules.training.tokens import embedded_tokens, gap_in_tokens, whole_call

CODES = ("future_leak", "padding_leak", "batch_leak")
FIRST_LATE_CHECKUP = 3


class Leaks(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self.gaps = dict.fromkeys(CODES, "the run had no checkup")

    def checked_up(self, checkup: Checkup) -> None:
        if 0 < checkup.number < FIRST_LATE_CHECKUP:
            return
        look, call = checkup.look, whole_call(checkup.look)
        if call is None:
            self.gaps = dict.fromkeys(CODES, "the pass is not one call of one model")
            return
        found = checkup.memo(embedded_tokens) or []
        results = {}
        if causal := next((it for it in found if it.shift == 1 and it.call == call), None):
            padding, axis = causal.padding if causal.axis else None, causal.axis
            padding = None if padding is None else padding.to(causal.source.device)
            results = leaks_in_step(
                look.recording, call, axis, padding, batch_dim=1 - axis, data=causal.source.index
            )
        elif inputs := look.document.calls[call].inputs:
            slot = look.recording.slot("op", inputs[0])
            has_rows = not slot.missing and self.run.is_loaded(slot.get())
            results = leaks_in_step(look.recording, call, batch_dim=0 if has_rows else None)
        self.gaps = {"batch_leak": "the batch's axis is not known"}
        if causal is None and (found or gap_in_tokens(checkup)):
            self.gaps["future_leak"] = "the targets do not show that the model is causal"
        for code, result in results.items():
            self.gaps[code] = result.not_checked
            for finding in result.findings:
                self.run.report(finding)
