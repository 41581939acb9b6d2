"""Reduces a recording to its architecture: no values, no source text, no paths, no credentials."""

from torchlens_nb.export.allowed_fields import SNAPSHOT
from torchlens_nb.export.privacy import for_sharing, restricted
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.redaction import redacted
from torchlens_nb.records.schema import Notice, Saving

ONE_PATH = Notice(
    "snapshot", "A snapshot covers one execution path. It holds no values, so none were checked."
)
# These are about values, which are gone.
_DROPPED_NOTICES = ("save_budget", "gradient_origin", "weights_unchecked", ONE_PATH.code)


def architecture_of(recording: Recording) -> Recording:
    bare = for_sharing(restricted(Recording(redacted(recording), notes=recording.notes), SNAPSHOT))
    document = bare.document
    for op in document.ops:
        op.check = "not_float" if op.check == "not_float" else "unchecked"
    document.notices = [
        ONE_PATH,
        *(it for it in document.notices if it.code not in _DROPPED_NOTICES),
    ]
    document.saving = Saving("none")
    document.quoting_ops = ()
    return bare
