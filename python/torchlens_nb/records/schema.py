"""The document: everything known about one capture except its tensors.

One versioned schema lies under the saved trace, the snapshot and the report. Records point at
each other by position in the document's lists.
"""

from pathlib import PurePath
from typing import Literal

from msgspec import Struct

from torchlens_nb.records.findings import RuleResult, Usage

# Generates TypeScript types.

SCHEMA_ID = "torchlens_nb/1"

Shape = tuple[int, ...]
Outcome = Literal["complete", "partial", "failed"]
OpKind = Literal["op", "input", "output", "opaque", "failed"]
ParamKind = Literal["parameter", "buffer", "constant"]
# Made by the forward pass, and maybe saved for backward; made by the backward pass; or made and
# freed inside one kernel.
HeldAs = Literal["forward", "saved", "backward", "gradient", "scratch"]
BadValue = Literal["nan", "inf", "-inf"]
Check = Literal["finite", "nonfinite", "not_float", "unchecked"]


class Source(Struct, frozen=True, gc=False):
    """A line of the model's code."""

    file: str
    line: int
    function: str
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def brief(self) -> str:
        """The file's name alone, and the line."""
        return f"{PurePath(self.file).name}:{self.line}"


class Geometry(Struct, frozen=True, gc=False):
    """Where a tensor lies in its storage, in elements."""

    shape: Shape
    stride: Shape
    offset: int


class Write(Struct, frozen=True, gc=False):
    """An in-place op that changed an operand through another view of its memory."""

    op: int
    target: Geometry
    reader: Geometry


class Arg(Struct, frozen=True, gc=False, omit_defaults=True):
    """One argument, with containers flattened: a tensor (`op`, `param` or both) or `text`.

    `name` is a position ("0"), a keyword ("dim") or a path into either ("0[2]"). A tensor has both
    `op` and `param` when the parameter was written earlier in the capture, by `op`. Its value is
    that of `op` with `writes` laid over it, or else that of `param`.
    """

    name: str
    op: int | None = None
    param: int | None = None
    text: str | None = None
    writes: tuple[Write, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return self.op is not None or self.param is not None


class Cause(Struct, frozen=True, gc=False):
    """The first non-finite cell of a parameter, buffer or constant, as it was during capture."""

    param: int
    index: Shape
    value: BadValue


class ParamFault(Struct, frozen=True, gc=False, omit_defaults=True):
    """A bad cell of a parameter or buffer, and the op that first read it or else that wrote it."""

    op: int
    index: Shape
    value: BadValue
    written: bool = False


class Reason(Struct, frozen=True, gc=False, omit_defaults=True):
    """Why an op made a NaN or an infinity, or raised. Only `evidence` may quote values."""

    text: str
    # The position in `args` of the operand at fault, and its cell. `evidence` continues its name.
    operand: int | None = None
    cell: Shape = ()
    evidence: str = ""


class NonFinite(Struct, gc=False, omit_defaults=True):
    """The non-finite cells of one value, and where they come from.

    `origins` are the ops where those cells began, this one included if some began here. Intended
    infinities have no origin; `mask` is the op that first held them.
    """

    nan: int
    posinf: int
    neginf: int
    first: Shape
    origins: tuple[int, ...] = ()
    mask: int | None = None
    cause: Cause | None = None


class Gradient(Struct, gc=False, omit_defaults=True):
    """What is known of an adjoint even when its value was not kept. `norm` is of finite cells."""

    norm: float | None = None
    nonfinite: int = 0
    began_here: bool = False
    # Under a loss scaler: the op's derivative is not finite in itself, so no scale would help.
    singular: bool = False


class OpRecord(Struct, gc=False, omit_defaults=True):
    """One tensor result of one call, or an input, an output, an opaque part or the failed call."""

    index: int
    label: str
    func: str
    call: int
    args: tuple[Arg, ...] = ()
    parents: tuple[int, ...] = ()
    # None only for the failed call and for ragged tensors.
    shape: Shape | None = None
    dtype: str = ""
    device: str = "cpu"
    nbytes: int = 0
    # None when there is no formula; 0 for ops that only move data.
    flops: int | None = None
    source: Source | None = None
    check: Check = "unchecked"
    kind: OpKind = "op"
    layout: str = "strided"
    # Position among the tensor results of its call, which are consecutive ops.
    result: int = 0
    # The argument name of an input, the path of an output, or what an opaque op stands for.
    name: str = ""
    # Largest finite magnitude, when the check found it. Cells that hold a mask value are left out.
    absmax: float | None = None
    nonfinite: NonFinite | None = None
    # Origins whose non-finite cells decide something here: an index, a Python number, a weight.
    harmed_by: tuple[int, ...] = ()
    # Positions in `args` of the operand that was written, and of the one whose memory is shared.
    mutates: int | None = None
    aliases: int | None = None
    # The call handed back that very operand, as `contiguous` or `dropout` in eval mode may.
    returns_operand: bool = False
    requires_grad: bool = False
    # The name of the custom autograd function inside which it ran.
    autograd_function: str = ""
    intervention: str = ""
    # The placements of a DTensor, whose record describes the local shard.
    placements: str = ""
    collective: bool = False
    grad: Gradient | None = None
    reason: Reason | None = None
    # Measured by a profile. The costs of a call with several results are at the first.
    seconds: float | None = None
    backward_seconds: float | None = None
    saved_for_backward_bytes: int | None = None

    @property
    def layer(self) -> str:
        """The label without its pass number."""
        return self.label.partition(":")[0]


class ModuleRecord(Struct, gc=False, omit_defaults=True):
    """One module object. The first is the root, at address "", even for a plain function."""

    address: str
    type: str
    # Its own parameters and buffers, not those of its children.
    params: tuple[int, ...] = ()
    training: bool = False
    # Further addresses of a module that is registered in several places.
    aliases: tuple[str, ...] = ()


class CallRecord(Struct, gc=False, omit_defaults=True):
    """One call of a module. It spans `ops[start:stop]`; the first call spans the whole capture."""

    module: int
    parent: int | None
    # Which call of this module it is, from 1.
    number: int
    start: int
    stop: int
    # The ops that produced its tensor outputs; they lie before `start` when it only hands one on.
    outputs: tuple[int, ...] = ()
    # The ops that produced its tensor arguments.
    inputs: tuple[int, ...] = ()
    # Measured by a profile: what the module spent outside its ops and the calls inside it.
    seconds: float | None = None
    backward_seconds: float | None = None
    saved_for_backward_bytes: int | None = None


class ParamRecord(Struct, gc=False, omit_defaults=True):
    """A tensor that the run found already there: a parameter, a buffer or another constant."""

    address: str
    kind: ParamKind
    shape: Shape
    dtype: str
    device: str = "cpu"
    nbytes: int = 0
    requires_grad: bool = False
    # Further addresses of a tied weight.
    aliases: tuple[str, ...] = ()
    placements: str = ""
    grad: Gradient | None = None
    fault: ParamFault | None = None
    # Its class holds it in fewer bits than its dtype says.
    quantized: bool = False


class Notice(Struct, frozen=True):
    """Something the reader must know to trust the trace. The text quotes no tensor values."""

    code: str
    text: str


class Overwrite(Struct, frozen=True):
    """A write to a tensor that an op had saved for its derivative: an operand, else its result."""

    saved_by: int
    operand: int | None
    written_by: int


class Clue(Struct, frozen=True, omit_defaults=True):
    """One sentence of an explanation, and the line of code to show under it."""

    text: str
    source: Source | None = None


class RootCause(Struct, frozen=True, omit_defaults=True):
    """The cause of an exception. It quotes shapes, dtypes and devices, but no values."""

    summary: str
    clues: tuple[Clue, ...] = ()


class Failure(Struct, frozen=True, omit_defaults=True):
    """The exception that ended the run. Its message may quote data."""

    type: str
    message: str
    op: int
    overwrite: Overwrite | None = None
    explanation: RootCause | None = None


class BadNumber(Struct, frozen=True, omit_defaults=True):
    """A Python number or a cell of a NumPy array, in the result of the run, that is not finite."""

    value: BadValue
    index: Shape = ()
    path: str = ""
    # Where Python first read values out of a tensor.
    read_at: Source | None = None


class Conditions(Struct, omit_defaults=True):
    """The circumstances of the run."""

    torch_version: str = ""
    package_version: str = ""
    training: bool = False
    grad_mode: Literal["grad", "no_grad", "inference"] = "grad"
    # Each autocast state that some op ran under, such as "cpu:bfloat16".
    autocast: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    rank: int | None = None
    world_size: int | None = None
    # The float32 kernels that CUDA was allowed to run in TF32: "matmul", "conv" or both.
    tf32: tuple[str, ...] = ()


class Saving(Struct, omit_defaults=True):
    """Which values were asked for and which were kept, as counts of ops."""

    policy: str = "all"
    saved: int = 0
    saved_bytes: int = 0
    spilled: int = 0
    over_budget: int = 0
    # Kept although not asked for, or past the budget, because they surround a first fault.
    around_fault: int = 0
    budget: int | None = None


class Backward(Struct, omit_defaults=True):
    """The backward passes that were observed. `seeds` are the ops they started from."""

    seeds: tuple[int, ...] = ()
    # The inputs that have gradients only because the capture tracked them.
    tracked: tuple[int, ...] = ()


class MemoryLevel(Struct, frozen=True, gc=False, omit_defaults=True):
    """The bytes held at an op, or in its backward pass, beyond what was there before the run."""

    op: int
    nbytes: int
    backward: bool = False


class Held(Struct, frozen=True, gc=False):
    """The tensors that one op made and that were alive at the peak."""

    op: int
    held_as: HeldAs
    nbytes: int
    tensors: int


class Memory(Struct):
    """What a profiled run held. There is no peak when it allocated nothing."""

    peak: MemoryLevel | None
    held: tuple[Held, ...]
    # In the order of the run. Of a long run, each is the highest of several.
    levels: tuple[MemoryLevel, ...]
    # All the parameters' gradients that it made, whether or not they were alive at the peak.
    gradient_bytes: int


class TimeBetween(Struct, frozen=True):
    """Time that passed between ops while one line of the user's was running."""

    source: Source
    seconds: float


class Profile(Struct, omit_defaults=True):
    """What `tl.profile` measured of the run as a whole, on one device."""

    device: str
    # The seconds of each timed run.
    forward_runs: tuple[float, ...] = ()
    backward_runs: tuple[float, ...] = ()
    # The median time of both passes with nothing observing them.
    plain_seconds: float | None = None
    memory: Memory | None = None
    # The peak of such a run by the device's own allocator, which also sees scratch memory.
    allocator_peak_bytes: int | None = None
    # The lines with the most time between ops, which is a part of the modules' own time.
    between: tuple[TimeBetween, ...] = ()
    # The median time of the real call, with compiled code as it is.
    compiled_seconds: float | None = None


class Document(Struct, omit_defaults=True):
    """One execution path of one model."""

    schema: str
    name: str
    outcome: Outcome
    ops: list[OpRecord]
    modules: list[ModuleRecord]
    calls: list[CallRecord]
    params: list[ParamRecord]
    notices: list[Notice]
    conditions: Conditions
    saving: Saving
    failure: Failure | None = None
    backward: Backward | None = None
    # A `record` block has no return value, so any value it leaves unused may be a result.
    open_ended: bool = False
    usage: Usage | None = None
    # By code, the results of `tl.check`, and in a report those of every rule.
    surveyed: dict[str, RuleResult] = {}
    profile: Profile | None = None
    # The ops whose literal arguments may hold a number that Python read out of a tensor. None
    # when the capture did not look for them.
    quoting_ops: tuple[int, ...] | None = None
    bad_number: BadNumber | None = None
