"""Keeps a capture out of the way while the model records a CUDA graph.

Its kernels do not run then, so there are no values. Any kernel of ours would become part of the
user's graph, and any read would abort it.
"""

from collections.abc import Callable

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.errors import UsageError
from torchlens_nb.tensors.devices import graph_capture_test


def notice_of_graph_capture(recorder: Recorder) -> Callable[[], bool] | None:
    """Says whether a graph is being recorded, and leaves a notice if so. None if none can be."""
    is_capturing = graph_capture_test()
    if is_capturing is None:
        return None
    if is_capturing():
        raise UsageError(
            "a capture cannot start while a CUDA graph is being recorded, where tensors have no "
            "values; trace the model outside torch.cuda.graph"
        )
    notice = recorder.notice

    def test() -> bool:
        if found := is_capturing():
            notice("opaque", "Calls that went into a CUDA graph are not recorded or checked.")
        return found

    return test
