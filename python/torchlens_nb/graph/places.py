"""Turns keys into places, and places into the records that the inspector shows.

js/src/sources/records.ts does the same for files, and a browser test holds the two together.
"""

from msgspec.structs import replace

from torchlens_nb.graph.schema import Details, Place
from torchlens_nb.records.recording import Recording

# A `cat` of thousands of tensors must still fit a message, and a screen.
MAX_LISTED = 64
MAX_MESSAGE = 2000


def op_place(recording: Recording, index: int) -> Place:
    return Place("op", index, recording.document.ops[index].label, index, index + 1)


def call_place(recording: Recording, index: int) -> Place:
    call = recording.document.calls[index]
    return Place("call", index, recording.call_key(index), call.start, call.stop)


def param_place(recording: Recording, index: int) -> Place:
    """A parameter is shown at the first op that reads it."""
    users = recording.users_of[index]
    start, stop = (users[0], users[0] + 1) if users else (0, 0)
    return Place("param", index, recording.document.params[index].address, start, stop)


def find(recording: Recording, key: str) -> Place | None:
    """The op, module call or parameter with this key; of several passes, the first."""
    document = recording.document
    for label in (key, f"{key}:1"):
        if label in recording.by_label:
            return op_place(recording, recording.by_label[label])
    for module, calls in zip(document.modules, recording.calls_of, strict=True):
        if key.startswith(module.address):
            for call in calls:
                if key in (module.address, f"{module.address}:{document.calls[call].number}"):
                    return call_place(recording, call)
    for index, param in enumerate(document.params):
        if key == param.address or key in param.aliases:
            return param_place(recording, index)
    return None


def details_of(recording: Recording, kind: str, index: int) -> Details:
    document = recording.document
    mentioned: list[int | None] = []
    params: list[int | None] = []
    if kind == "op":
        op = document.ops[index]
        args = op.args[:MAX_LISTED]
        details = Details(op_place(recording, index), omitted=len(op.args) - len(args))
        details.op = replace(op, args=args, parents=op.parents[:MAX_LISTED])
        details.module, details.module_key = recording.module_of(op), recording.call_key(op.call)
        related = recording.children[index]
        mentioned += [arg.op for arg in args] + [write.op for arg in args for write in arg.writes]
        mentioned += op.nonfinite.origins[:MAX_LISTED] if op.nonfinite else ()
        params += [arg.param for arg in args]
        operands = [document.ops[arg.op] for arg in args if arg.op is not None]
        details.operands = {it.index: (it.shape, it.dtype, it.device) for it in operands}
        if (failure := document.failure) and failure.op == index:
            details.failure = f"{failure.type}: {failure.message[:MAX_MESSAGE]}"
    elif kind == "call":
        call = document.calls[index]
        module = document.modules[call.module]
        details = Details(call_place(recording, index), call=call, module=module)
        details.module_key = details.place.key
        details.omitted = max(0, len(module.params) - MAX_LISTED)
        related = list(call.outputs)
        params += module.params[:MAX_LISTED]
    else:
        details = Details(param_place(recording, index), param=document.params[index])
        related = recording.users_of[index]
    details.related = tuple(related[:MAX_LISTED])
    details.omitted += len(related) - len(details.related)
    mentioned += details.related
    details.labels = {at: document.ops[at].label for at in mentioned if at is not None}
    details.params = {at: document.params[at] for at in params if at is not None}
    return details
