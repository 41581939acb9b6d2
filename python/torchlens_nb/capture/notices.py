"""What the reader must be told that is known only when the run is over."""

import difflib
import re

from torchlens_nb.capture.listeners.calls import CallListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.values.keeping import ValueKeeper
from torchlens_nb.internals.reliances import NOTICE_CODE
from torchlens_nb.internals.torch_private import changes_that_affect_a_trace
from torchlens_nb.records.schema import Saving
from torchlens_nb.records.selectors import Selector
from torchlens_nb.records.wording import counted

# A trace with one of these lacks some of what the model computed.
MAKES_PARTIAL = frozenset({"opaque", "other_thread", "recording_failed"})
# These mean that the capture did not do what its caller asked, so they are also warnings.
ALSO_WARNED = frozenset({"intervention_unmatched", "save_unmatched"})


def add_run_notices(recorder: Recorder, calls: CallListener, ran_elsewhere: bool) -> None:
    if recorder.locator.saw_compiled:
        recorder.notice(
            "compiled",
            "Compiled parts ran eagerly so that they could be seen. Rounding and random draws may "
            "differ from the compiled run.",
        )
    if ran_elsewhere and (
        recorder.open_ended or any(param.kind == "constant" for param in recorder.inventory.params)
    ):
        recorder.notice(
            "other_thread",
            "Modules of the model ran on another thread, which is not recorded; what they "
            "computed has no edge back.",
        )
    if read := calls.first_python_read:
        where = f", first at {read.source.brief}" if read.source else ""
        recorder.notice(
            "python_values",
            f"Values were read out of torch{where}; what Python computes from them has no edge "
            "back.",
        )
    for text in changes_that_affect_a_trace():
        recorder.notice(NOTICE_CODE, text)
    for rule, sites in recorder.selection.applied.items():
        if not sites:
            recorder.notice(
                "intervention_unmatched",
                f"The intervention {rule.name} changed nothing: no op that the model computes "
                f"matches {rule.selector}.{_nearest_names(recorder, rule.selector)}",
            )


def add_saving_notices(recorder: Recorder, values: ValueKeeper, saving: Saving) -> None:
    if values.selector is not None and not (saving.saved or saving.over_budget):
        nearest = _nearest_names(recorder, values.selector)
        recorder.notice(
            "save_unmatched", f"No value was saved: no op matches {saving.policy}.{nearest}"
        )
    lost = counted(saving.over_budget, "value was", "values were")
    if values.store.ran_out:
        recorder.notice(
            "out_of_memory",
            f"Memory ran out, so {lost} dropped to let the run go on; "
            "set spill_dir, or save fewer with a selector.",
        )
    elif saving.over_budget:
        recorder.notice(
            "save_budget",
            f"{lost} not kept because the save budget was spent; "
            "raise max_saved_bytes or set spill_dir.",
        )


def _nearest_names(recorder: Recorder, selector: Selector) -> str:
    """For each name in the selector that the run does not have, those most like it."""
    addresses = {module.address for module in recorder.inventory.modules} - {""}
    known = {
        "func": {op.func for op in recorder.ops if op.kind == "op"},
        "label": {op.layer for op in recorder.ops},
    }
    nearest: list[str] = []
    for kind, name in re.findall(r"(\w+)\('([^']*)'\)", selector.text):
        names = known.get(kind, addresses)
        if name not in names:
            nearest += sorted(found for found in names if found.endswith(f".{name}"))[:3] or (
                difflib.get_close_matches(name, names, cutoff=0)
            )
    return f" The nearest names are {', '.join(map(repr, nearest))}." if nearest else ""
