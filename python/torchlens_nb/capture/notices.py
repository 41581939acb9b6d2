"""What the reader must be told that is known only when the run is over."""

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.records.schema import Saving


def add_closing_notices(recorder: Recorder, saving: Saving) -> None:
    if recorder.locator.saw_compiled:
        recorder.notice(
            "compiled",
            "Compiled parts ran eagerly so that they could be seen. Rounding and random draws may "
            "differ from the compiled run.",
        )
    if recorder.ran_elsewhere and (
        recorder.open_ended or any(param.kind == "constant" for param in recorder.inventory.params)
    ):
        recorder.notice(
            "other_thread",
            "Modules of the model ran on another thread, which is not recorded; what they "
            "computed has no edge back.",
        )
    if read := recorder.first_python_read:
        where = f", first at {read.source.brief}" if read.source else ""
        recorder.notice(
            "python_values",
            f"Values were read out of torch{where}; what Python computes from them has no edge "
            "back.",
        )
    for rule, sites in recorder.applied.items():
        if not sites:
            recorder.notice(
                "intervention_unmatched",
                f"The intervention {rule.name} changed nothing: no op that the model computes "
                f"matches {rule.selector}.",
            )
    if recorder.saver.selector is not None and not (saving.saved or saving.over_budget):
        recorder.notice("save_unmatched", f"No value was saved: no op matches {saving.policy}.")
    if saving.over_budget:
        recorder.notice(
            "save_budget",
            f"{saving.over_budget:,} values were not kept because the save budget was spent; "
            "raise max_saved_bytes or set spill_dir.",
        )
