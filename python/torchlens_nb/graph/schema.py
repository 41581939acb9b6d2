"""What the browser is told about the graph.

A scope is one small graph: the direct children of a module call and the edges between them.
Every node covers a run of consecutive ops, so any fact about ops can be summed over a node.
"""

# Generates TypeScript types.

from typing import Literal

from msgspec import Struct

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.metrics import Totals
from torchlens_nb.records.schema import (
    CallRecord,
    Document,
    ModuleRecord,
    OpRecord,
    ParamRecord,
    Shape,
)

ROOT = "0"
# The end of an edge that lies beyond the scope.
OUTSIDE = -1
# Names are cut to this length.
MAX_TEXT = 120

NodeKind = Literal["op", "input", "output", "opaque", "failed", "module", "fold", "group"]
NodeHealth = Literal["finite", "unchecked", "quiet", "bad"]


class Node(Totals):
    """An op, or a box around `ops[start:stop]`: a module call, repeated blocks or a group."""

    kind: NodeKind
    # The op's label, the call's key, or "first..last" op label for a fold or a group.
    key: str
    title: str
    subtitle: str
    start: int
    stop: int
    # The scope that a box opens to.
    scope: str = ""
    # A module that ran a single op is drawn as that op, which then has these too.
    call: int | None = None
    module: str = ""
    repeats: int = 0
    # It only rearranges or hands on its operand, or makes an empty tensor.
    plumbing: bool = False
    # The weights that its ops read. A module's own count, as on the card, is given if it differs.
    params: int = 0
    held_params: int | None = None
    # How many of its ops have no formula, and so are missing from `flops`.
    uncounted: int = 0
    health: NodeHealth = "finite"


class Edge(Struct, omit_defaults=True):
    """One tensor, or a bundle of them, between two positions in `Scope.nodes`."""

    source: int
    target: int
    # The ops that produced the tensors (of a large bundle, the first), and a reader of the first.
    ops: tuple[int, ...]
    consumer: int
    label: str
    # "fault" enters the op where things went wrong; "bad" carries the harm onward.
    state: Literal["clean", "fault", "bad"] = "clean"
    # One of many long edges, such as a mask into every block. It is left out of the layout.
    far: bool = False
    # What is at the end that lies beyond the scope.
    outside: str = ""


class Scope(Struct):
    id: str
    nodes: list[Node]
    edges: list[Edge]


class Place(Struct):
    """Something that can be selected, and the ops that show where it is."""

    kind: Literal["op", "call", "param", "group"]
    index: int
    key: str
    start: int
    stop: int


class MemoryColumn(Struct, omit_defaults=True):
    """A `MemoryLevel` of a profile, with the names of its op."""

    op: int
    label: str
    module: str
    nbytes: int
    backward: bool = False


class Overview(Struct, omit_defaults=True):
    """The first picture: the scopes that start open, outermost first."""

    name: str
    status: str
    headline: str
    ops: int
    has_gradients: bool
    root: Node
    scopes: list[Scope]
    selected: Place | None
    memory: list[MemoryColumn] = []
    # Its nodes come without parameters and metrics, which the browser then asks for.
    lacks_totals: bool = False
    findings: list[FindingRecord] = []


class Details(Struct, omit_defaults=True):
    """The records behind one selection, with the names of what they point at."""

    place: Place
    op: OpRecord | None = None
    call: CallRecord | None = None
    param: ParamRecord | None = None
    # The module that was called, or in which the op ran, and the key of that call.
    module: ModuleRecord | None = None
    module_key: str = ""
    # The ops that read an op or a parameter, or that a call returned.
    related: tuple[int, ...] = ()
    # How many arguments, parameters and related ops were cut from the lists.
    omitted: int = 0
    labels: dict[int, str] = {}
    # The shape, dtype and device of each op that is an argument.
    operands: dict[int, tuple[Shape | None, str, str]] = {}
    # What the failed call raised.
    failure: str = ""
    params: dict[int, ParamRecord] = {}


class Matches(Struct):
    """How many places match a search, and the one that was asked for."""

    total: int
    place: Place | None


class Embedded(Struct):
    """What a file holds in place of a kernel. A very large graph comes without its records."""

    overview: Overview
    # Those that are not already in the overview.
    scopes: list[Scope]
    document: Document | None
    omitted_scopes: int = 0
