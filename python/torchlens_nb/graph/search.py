"""Searches a trace, and finds what lies upstream or downstream of a place.

A query is terms that must all hold. `func:`, `dtype:`, `shape:` and `is:` test a tensor, and
`module:` says where it lies. A plain word holds for what it names and for all that lies in a module
which it names. So that `mlp` alone does not list everything in there, a match must owe at least one
term to itself.
js/src/sources/search.ts does the same for files, and a browser test holds the two together.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from functools import lru_cache
from typing import NamedTuple

from torchlens_nb.errors import UsageError
from torchlens_nb.graph.places import call_place, find, op_place, param_place
from torchlens_nb.graph.schema import Matches, Place
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import ModuleRecord, OpRecord, ParamRecord

TENSOR_FIELD = re.compile(r"(func|dtype|shape|is):(.*)")
# What a card or the inspector copies, such as `log.params['fc.weight']` or `log['relu_1_2'].out`.
EXPRESSION = re.compile(r"""\s*[\w.…]*\[(['"])(.*?)\1\]""")
# The variable in front of an address that was copied from code.
VARIABLE = re.compile(r"^\s*(self|model|net)(\.|(?=\[))")
STATES = ("nonfinite", "nan", "inf", "inplace")


class Facts(NamedTuple):
    """What the tensor fields ask of an op or a parameter."""

    record: OpRecord | ParamRecord
    # For a parameter, the functions that read it.
    funcs: Set[str]
    states: Set[str]


class Query:
    def __init__(self, text: str) -> None:
        terms = re.sub(r",\s+", ",", text.lower()).split()
        fields = [TENSOR_FIELD.fullmatch(term) for term in terms]
        self.tests = [_test(*field.groups()) for field in fields if field]
        # The terms that a module can meet on behalf of all that is in it.
        self.places = {term for term, field in zip(terms, fields, strict=True) if not field}
        self.words = {term for term in self.places if not term.startswith("module:")}

    def words_in(self, text: str) -> set[str]:
        text = text.lower()
        return {word for word in self.words if _reader_of(word)(text)}

    def met_by(self, module: ModuleRecord) -> set[str]:
        address, kind = module.address.lower(), module.type.lower()
        names = {term: term.removeprefix("module:") for term in self.places - self.words}
        inside = {
            term
            for term, name in names.items()
            if name == kind or re.search(rf"(?<![^.]){_pattern_of(name)}(?![^.])", address)
        }
        return inside | self.words_in(f"{module.address} {module.type}")


def _pattern_of(word: str) -> str:
    """An address as Python code or a selector writes it: `h[3].mlp`, `heads['a']` or `h.*.mlp`."""
    dotted = re.sub(r"""\[['"]?([\w*-]+)['"]?\]""", r".\1", word).removeprefix(".")
    return "[^. ]*".join(map(re.escape, dotted.split("*")))


@lru_cache(maxsize=64)
def _reader_of(word: str) -> Callable[[str], object]:
    """A plain word may be any part of a text. One with `*` or `[` is the end of an address."""
    if "*" not in word and "[" not in word:
        return lambda text: word in text
    search = re.compile(rf"(?<![^. ]){_pattern_of(word)}(?![^ ])").search
    return lambda text: word in text or search(text)


def search(recording: Recording, query: str, position: int) -> Matches:
    """The match at `position`, which wraps around. Exact names come first, then execution order."""
    copied = EXPRESSION.match(query)
    named = find(recording, re.sub(r"\\(.)", r"\1", copied[2]) if copied else query.strip())
    places = [named] if named and (copied or ":" in query) else _places(recording, query)
    if not places and (copied or VARIABLE.match(query)):
        places = _places(recording, copied[2] if copied else VARIABLE.sub("", query))
    # A module that ran one op is drawn as that op, and a click on it selects the op.
    drawn = (op_place(recording, at.start) if _is_one_op(at) else at for at in places)
    places = [*{(at.kind, at.index): at for at in drawn}.values()]
    return Matches(len(places), places[position % len(places)] if places else None)


def _is_one_op(place: Place) -> bool:
    return place.kind == "call" and place.stop - place.start == 1


def _places(recording: Recording, text: str) -> list[Place]:
    query = Query(text)
    if not (query.places or query.tests):
        return []
    places = [*_calls_and_ops(recording, query), *_params(recording, query)]
    return sorted(places, key=lambda at: (at.key.lower() not in query.words, at.start, -at.stop))


def _calls_and_ops(recording: Recording, query: Query) -> Iterator[Place]:
    document = recording.document
    met = [query.met_by(module) for module in document.modules]
    around: list[set[str]] = []
    for index, call in enumerate(document.calls):
        around.append(met[call.module] | (set() if call.parent is None else around[call.parent]))
        named = call.module and met[call.module] & query.words
        if named and not query.tests and around[index] == query.places:
            yield call_place(recording, index)
    for op in document.ops:
        own = query.words_in(f"{op.label} {op.name}")
        if own | around[op.call] != query.places:
            continue
        if query.tests:
            facts = Facts(op, {op.func.lower()}, _states_of(op))
            if all(test(facts) for test in query.tests):
                yield op_place(recording, op.index)
        elif own or not query.words:
            yield op_place(recording, op.index)


def _params(recording: Recording, query: Query) -> Iterator[Place]:
    document = recording.document
    modules = {module.address: module for module in document.modules}
    # A verdict names a cell of a parameter, and may be pasted as it is.
    words = {word: re.sub(r"(?<=.)\[[\d,]*\]$", "", word) for word in query.words}
    spoiled: dict[int, set[str]] = defaultdict(set)
    for op in document.ops if query.tests and words else ():
        if op.nonfinite and (cause := op.nonfinite.cause):
            spoiled[cause.param] |= {"nonfinite", cause.value.removeprefix("-")}
    for index, param in enumerate(document.params):
        own: set[str] = set()
        for address in (param.address, *param.aliases):
            whole, holder = address.lower(), address.rpartition(".")[0].lower()
            own |= {
                word
                for word, text in words.items()
                if (_reader_of(word)(whole) and not _reader_of(word)(holder))
                or f".{whole}".endswith(f".{text}")
            }
        if not own:
            continue
        around: set[str] = set()
        for parts in (address.split(".") for address in (param.address, *param.aliases)):
            holders = (modules.get(".".join(parts[:depth])) for depth in range(len(parts)))
            around.update(*(query.met_by(module) for module in holders if module))
        funcs = {document.ops[op].func.lower() for op in recording.users_of[index]}
        facts = Facts(param, funcs, spoiled[index])
        if own | around == query.places and all(test(facts) for test in query.tests):
            yield param_place(recording, index)


def _states_of(op: OpRecord) -> set[str]:
    states = set() if op.mutates is None else {"inplace"}
    if found := op.nonfinite:
        counts = {"nonfinite": 1, "nan": found.nan, "inf": found.posinf + found.neginf}
        states.update(state for state, count in counts.items() if count)
    return states


def _test(field: str, value: str) -> Callable[[Facts], bool]:
    if field == "func":
        return lambda facts: value in facts.funcs
    if field == "dtype":
        return lambda facts: facts.record.dtype.startswith(value.removeprefix("torch."))
    if field == "shape":
        sizes = re.findall(r"\d+|\*", value)
        return lambda facts: (
            (shape := facts.record.shape) is not None
            and len(shape) == len(sizes)
            and all(size in ("*", str(real)) for size, real in zip(sizes, shape, strict=True))
        )
    if (state := value.replace("-", "")) not in STATES:
        raise UsageError(f"is: takes one of {', '.join(STATES)}")
    return lambda facts: state in facts.states


def cone(recording: Recording, start: int, stop: int, upstream: bool) -> list[bool]:
    """For each op, whether it is one of `ops[start:stop]` or feeds them (or is fed by them)."""
    ops = recording.document.ops
    inside = [start <= op.index < stop for op in ops]
    if upstream:
        for op in reversed(ops[:stop]):
            for parent in op.parents if inside[op.index] else ():
                inside[parent] = True
    else:
        for op in ops[stop:]:
            inside[op.index] = any(inside[parent] for parent in op.parents)
    return inside
