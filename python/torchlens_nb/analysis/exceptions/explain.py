"""Finds the explanation of a failed run, and writes it into the document."""

from msgspec.structs import replace

from torchlens_nb.analysis.exceptions.carried import explain_second_backward
from torchlens_nb.analysis.exceptions.derivative import explain_derivative
from torchlens_nb.analysis.exceptions.mismatch import explain_mismatch
from torchlens_nb.analysis.exceptions.no_graph import explain_missing_graph
from torchlens_nb.analysis.exceptions.overwritten import find_overwrite
from torchlens_nb.analysis.exceptions.recomputed import explain_recomputation
from torchlens_nb.analysis.exceptions.unused import explain_unused_input
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Notice

# The first that has something to say is the answer.
_OF_BACKWARD = (
    explain_missing_graph,
    explain_second_backward,
    explain_unused_input,
    explain_recomputation,
    explain_derivative,
)


def explain_failure(recording: Recording, facts: FailureFacts) -> None:
    document = recording.document
    failure = document.failure
    if failure is None or document.ops[failure.op].reason:
        return
    try:
        if overwrite := find_overwrite(recording, failure):
            document.failure = replace(failure, overwrite=overwrite)
            return
        for explain in _OF_BACKWARD if facts.in_backward else (explain_mismatch,):
            if explanation := explain(recording, failure, facts):
                document.failure = replace(failure, explanation=explanation)
                return
    except Exception as error:
        # A fault of ours must not take the place of the user's exception.
        text = f"Looking for the cause of the exception failed with {type(error).__name__}."
        document.notices.append(Notice("explaining_failed", text))
