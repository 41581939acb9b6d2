"""Writes the cards of a worked example from a recording."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile

import torch

from torchlens_nb.analysis.contributions import (
    Kind,
    Quantity,
    Use,
    contributions_to,
    hands_on,
    is_custom,
    is_seed,
    kind_of,
    quantity_of,
    uses_of,
)
from torchlens_nb.analysis.replay import (
    check_replayed,
    operand_value,
    refuse_changed_weight,
    replay,
)
from torchlens_nb.analysis.verify import skip_reason
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.ops.table import canonical
from torchlens_nb.questions.explain.match import match_rule
from torchlens_nb.questions.explain.notation import (
    Phrase,
    Role,
    Writer,
    atom,
    call,
    join,
    subscript,
)
from torchlens_nb.questions.explain.rules import GLOSSARY, letters_of
from torchlens_nb.questions.explain.steps import Equation, StepCard, Term, WorkedExample
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.records.values import WHY_MISSING

MAX_OPS = 60
MAX_TERMS = 12
# Past this many characters a subformula keeps its name, or reuse would double it at every step.
MAX_INLINED = 100

UPDATED = "updated"

_AT_UPDATE = "the update is outside autograd, so nothing passes back"

Share = tuple[Kind, torch.Tensor | None]

_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_NOTES: dict[Kind, str] = {
    "stop": "stop-gradient: nothing passes back",
    "unused": "does not lead to the loss",
    "custom": "no formula is known; this is what the other uses leave of the adjoint",
}


def steps_of(
    recording: Recording, chosen: list[int] | None, writer: Writer, both: bool
) -> WorkedExample:
    """The cards for the chosen ops, or for all of them; with `both`, the adjoints too."""
    document = recording.document
    pool = document.ops if chosen is None else [document.ops[index] for index in chosen]
    ops = [op for op in pool if op.kind in ("op", "opaque")]
    if len(ops) > MAX_OPS:
        raise UsageError(
            f"explain shows at most {MAX_OPS} ops, not {len(ops):,}; choose some with a selector, "
            "as in tl.explain(log, only=tl.in_module('head'))"
        )
    if not pool:
        raise UsageError("there is nothing to explain: no op was recorded, or none matches only=")
    read = [each for op in ops for arg in op.args if arg.is_tensor for each in _sources(arg)]
    inputs = [Quantity("op", op.index) for op in pool if op.kind == "input"]
    made = [Quantity("op", op.index) for op in ops]
    given = [quantity for quantity in dict.fromkeys(inputs + read) if quantity not in made]
    if len(given) > 3 * MAX_OPS:
        raise UsageError(
            f"these ops read {len(given):,} tensors; choose fewer with only=<selector>"
        )

    _refuse_changed_weights(recording, ops)

    author = _Author(recording, writer, given, ops, whole=chosen is None)
    steps = WorkedExample(
        document.name,
        author.formulas(),
        [author.given_card(quantity) for quantity in given],
        [author.primal_card(op) for op in ops],
        [],
        [],
    )
    if both and document.backward is None:
        steps.notes.append(f"Forward only: {WHY_MISSING['no_grad']}.")
    elif both:
        # Inputs and boundaries get a card even with no gradient, to say why there is none.
        always = inputs + [Quantity("op", op.index) for op in ops if _is_boundary(recording, op)]
        order = [q for q in reversed(given + made) if q in always or q.record(recording).grad]
        steps.backward = [author.adjoint_card(quantity) for quantity in order]
    if chosen is not None:
        total = sum(op.kind in ("op", "opaque") for op in document.ops)
        steps.notes.append(f"Shown {len(ops)} of {total:,} ops; what they read counts as given.")
    if steps.backward and any(op.grad and _is_update(recording, op) for op in ops):
        steps.notes.append(
            "Each value of an updated weight has its own adjoint here; the trace's gradient of the "
            "weight is their sum."
        )
    if document.failure:
        steps.notes.append(f"The run failed at {document.ops[document.failure.op].label}.")
    if any(arg.writes for op in pool for arg in op.args):
        steps.notes.append(
            f"{UPDATED}(a, b) is a, with b in the cells that b wrote through a view of its memory."
        )
    rules = " ".join(f"{m.rule.primal} {m.rule.local}" for m in author.matches.values() if m)
    steps.notes += [f"{writer.function(f)} is {GLOSSARY[f]}." for f in GLOSSARY if f"{f}(" in rules]
    return steps


def _refuse_changed_weights(recording: Recording, ops: list[OpRecord]) -> None:
    """Today's weights beside the recorded results would make equations that are false."""
    all_ops = recording.document.ops
    for op in ops:
        operands = [arg for arg in op.args if arg.is_tensor]
        for arg in operands:
            refuse_changed_weight(recording, arg)
        # A trace without gradients has no checksums, so only a replay shows a write to `.data`.
        may_read_weight = any(a.op is None or all_ops[a.op].aliases is not None for a in operands)
        if may_read_weight and not skip_reason(recording, op):
            check_replayed(recording, op, replay(recording, op))


class _Author:
    """Holds the names of the quantities, and writes the cards with them."""

    def __init__(
        self,
        recording: Recording,
        writer: Writer,
        given: list[Quantity],
        ops: list[OpRecord],
        whole: bool,
    ) -> None:
        self.recording, self.writer, self.ops, self.whole = recording, writer, ops, whole
        # The parameters of a selection are named from the module that holds them all.
        addresses = [recording.document.params[at].address for kind, at in given if kind == "param"]
        self.prefix = "" if whole else _common_module(addresses)
        self.matches = {op.index: match_rule(recording, op) for op in ops}
        self.names: dict[Quantity, str] = {}
        letter = "v"
        while any(re.fullmatch(rf"{letter}\d+", self.name(quantity)) for quantity in given):
            letter += "v"
        for number, op in enumerate(ops, 1):
            self.names[Quantity("op", op.index)] = writer.numbered(letter, number)

    def name(self, quantity: Quantity) -> str:
        if quantity in self.names:
            return self.names[quantity]
        record = quantity.record(self.recording)
        if not isinstance(record, OpRecord):
            return record.address.removeprefix(self.prefix)
        return record.name if record.kind == "input" and record.name else record.label

    def formulas(self) -> list[Equation]:
        """Each result in terms of the inputs, and then the parts that were too long to put in."""
        document = self.recording.document
        inputs = [Quantity("op", op.index) for op in document.ops if op.kind == "input"]
        function = "f" if document.name.strip("<>") == "lambda" else document.name
        head = call(function, [atom(self.name(q), "primal") for q in inputs])
        outputs = [op.args[0] for op in document.ops if op.kind == "output" and self.whole]
        heads = [join(head, f"[{at}]" if outputs[1:] else "") for at in range(len(outputs))]
        # An output that was written through a view is no longer the value that its op made.
        returned = [None if arg.writes else quantity_of(arg) for arg in outputs]
        inlined: dict[Quantity, Phrase] = {}
        results: list[Equation] = []
        parts: list[Equation] = []

        def inline(arg: Arg) -> Phrase:
            return self._with_writes(arg, lambda each: inlined.get(each) or self._atom(each))

        in_written_outputs = {q for arg in outputs if arg.writes for q in _sources(arg)}
        for op in self.ops:
            quantity = Quantity("op", op.index)
            symbol = self._atom(quantity)
            phrase = self._apply(op, inline)
            used = any(use.consumer in self.matches for use in uses_of(self.recording, quantity))
            used = used or quantity in in_written_outputs
            if quantity in returned:
                results.append((heads[returned.index(quantity)], *[symbol] * used, phrase))
            elif is_seed(self.recording, quantity):
                results.append((atom("loss"), symbol, phrase))
            elif not used:
                results.append((symbol, phrase))
            elif len(str(phrase)) > MAX_INLINED:
                parts.append((symbol, phrase))
            else:
                inlined[quantity] = phrase
        written = [(heads[at], inline(arg)) for at, arg in enumerate(outputs) if arg.writes]
        return written + results + parts[::-1]

    def given_card(self, quantity: Quantity) -> StepCard:
        equation = (atom(self.name(quantity), "primal"), self._number(_arg_for(quantity)))
        return StepCard(_key("primal", quantity), self._caption(quantity), equation)

    def primal_card(self, op: OpRecord) -> StepCard:
        quantity = Quantity("op", op.index)
        equation = _chain(
            atom(self.name(quantity), "primal"),
            self._apply(op, self._symbol),
            self._apply(op, self._number),
            self._number(_arg_for(quantity)),
        )
        card = StepCard(_key("primal", quantity), op.label, equation)
        if _is_update(self.recording, op):
            card.tags.append("update")
        elif is_custom(op) and op.autograd_function:
            card.tags.append(f"in {op.autograd_function}")
        elif _is_boundary(self.recording, op):
            card.tags.append("stop-gradient")
        if op.intervention:
            card.tags.append(op.intervention)
        return card

    def adjoint_card(self, quantity: Quantity) -> StepCard:
        recording, writer = self.recording, self.writer
        record, name = quantity.record(recording), self.name(quantity)
        symbol = atom(writer.adjoint(name), "adjoint")
        equation = (symbol, writer.value(self._adjoint(quantity), "adjoint"))
        card = StepCard(_key("adjoint", quantity), self._caption(quantity), equation)
        card.needs.add(_key("primal", quantity))
        if not record.requires_grad and not (record.grad or self._was_cut(quantity)):
            card.equation, card.note = (symbol, atom("0", "adjoint")), "it needs no gradient"
            return card
        uses = uses_of(recording, quantity)
        # A loaded trace cannot replay; its contributions then come from the rules alone.
        found: list[Share] = [(kind_of(recording, quantity, use), None) for use in uses]
        with suppress(ValueUnavailableError):
            found = [(part.kind, part.value) for part in contributions_to(recording, quantity)]
        ops = recording.document.ops
        updates = [use for use in uses if _is_update(recording, ops[use.consumer])]
        if updates:
            card.equation = (
                symbol,
                writer.value(self._before_update(quantity, updates), "adjoint"),
            )
        for use, share in zip(uses[:MAX_TERMS], found, strict=False):
            card.terms.append(self._term(card, quantity, use, share))
        if is_seed(recording, quantity):
            card.tags.append("seed")
            card.note = "the backward pass starts here"
            if len(found) > len(uses) > 0:
                seed = (atom("seed", "contribution"), writer.value(found[-1][1], "contribution"))
                card.terms.append(Term("seed", (), seed))
        elif found and not updates and all(kind == "stop" for kind, _ in found):
            card.tags.append("stop-gradient")
        if not record.grad:
            card.equation, card.note = (symbol, atom("0", "adjoint")), "no gradient reached it"
        elif len(uses) > MAX_TERMS:
            card.note = f"shown {MAX_TERMS} of {len(uses):,} contributions"
        elif card.terms:
            letters = [f"t{number}" for number in range(len(card.terms))]
            sums = [
                writer.formula(
                    " + ".join(letters),
                    {
                        t: term.contribution[side]
                        for t, term in zip(letters, card.terms, strict=True)
                    },
                )
                for side in ((0, -1) if len(letters) > 1 else (0,))
            ]
            card.equation = (symbol, *sums, card.equation[1])
        return card

    def _was_cut(self, quantity: Quantity) -> bool:
        record = quantity.record(self.recording)
        return isinstance(record, OpRecord) and _is_boundary(self.recording, record)

    def _before_update(self, quantity: Quantity, updates: list[Use]) -> torch.Tensor | None:
        """Autograd adds the gradients of a weight's later values to the same leaf."""
        total = self._adjoint(quantity)
        for consumer, operand in updates:
            op = self.recording.document.ops[consumer]
            if op.grad and op.mutates == operand:
                later = self._adjoint(Quantity("op", consumer))
                total = None if total is None or later is None else total - later
        return total

    def _term(self, card: StepCard, quantity: Quantity, use: Use, share: Share) -> Term:
        """One use as a bare number, and then with its working where a rule gives that number."""
        writer, op, (kind, value) = self.writer, self.recording.document.ops[use.consumer], share
        consumer, arg = Quantity("op", op.index), op.args[use.operand]
        name, result = self.name(quantity), self.name(consumer)
        twice = sum(each.consumer == op.index for each in uses_of(self.recording, quantity)) > 1
        mark = writer.operand(use.operand) if twice else ""
        caption = f"through {result}" + (f", operand {use.operand}" if twice else "")
        symbol = atom(writer.contribution(name, result) + mark, "contribution")
        if _is_update(self.recording, op):
            return Term(caption, (), (symbol, atom("0", "contribution")), _AT_UPDATE)
        if kind in ("stop", "unused"):
            return Term(caption, (), (symbol, atom("0", "contribution")), _NOTES[kind])

        card.needs.add(_key("adjoint", consumer))
        match, grad = self.matches.get(op.index), self._adjoint(consumer)
        working = None
        if match and grad is not None and kind == "flow":
            working = match.work_out(arg, grad, value)
        if match is None or working is None:
            card.needs |= {_key("primal", quantity_of(each)) for each in op.args if each.is_tensor}
            note = f"no formula is known for {op.func} here; the number is autograd's"
            if op.mutates is not None and hands_on(self.recording, op) is not None:
                note = "written under no_grad, which autograd takes for no change"
            note = _NOTES.get(kind, note) if op.index in self.matches else "outside the selection"
            return Term(caption, (), (symbol, writer.value(value, "contribution")), note)

        read = [each for letter, each in match.args.items() if letter in letters_of(working.local)]
        card.needs |= {_key("primal", quantity_of(each)) for each in read if each.is_tensor}
        args = {**match.args, "y": _arg_for(consumer)}
        count = {"n": atom(f"{float(match.values['n']):.0f}", "constant")}
        local = _chain(
            atom(writer.local(result, name) + mark, "local"),
            *(
                writer.formula(working.local, {x: show(each) for x, each in args.items()} | count)
                for show in (self._symbol, self._number)
            ),
            writer.value(working.local_value, "local"),
        )
        contribution = (
            symbol,
            writer.formula(
                working.chain, {"g": atom(writer.adjoint(result), "adjoint"), "d": local[0]}
            ),
            writer.formula(working.chain, {"g": writer.value(grad, "adjoint"), "d": local[-1]}),
            writer.value(working.value, "contribution"),
        )
        return Term(caption, local, contribution, working.note)

    def _apply(self, op: OpRecord, show: Callable[[Arg], Phrase]) -> Phrase:
        """The op's rule, or else its call, with each tensor written by `show`."""

        def write(arg: Arg) -> Phrase:
            return show(arg) if arg.is_tensor else self._symbol(arg)

        if (match := self.matches[op.index]) and not match.over_axes:
            phrases = {letter: write(arg) for letter, arg in match.args.items()}
            # `3 * x` reaches torch as `x * 3`.
            scaled = canonical(op.func) == "mul" and not match.args["b"].is_tensor
            return self.writer.formula("b * a" if scaled else match.rule.primal, phrases)
        operands = [write(arg) for arg in op.args[:MAX_TERMS]]
        if (sign := _COMPARISONS.get(canonical(op.func))) and len(op.args) == 2:
            return self.writer.comparison(operands[0], sign, operands[1])
        if op.func == "getitem" and len(op.args) <= MAX_TERMS:
            return subscript(operands[0], operands[1:])
        args = [
            a for a in op.args if a.name[0].isdigit() or (a.name[0] != "_" and a.text != "None")
        ]
        shown = [
            write(arg) if arg.name[0].isdigit() else join(f"{arg.name}=", write(arg))
            for arg in args[:MAX_TERMS]
        ]
        more = [atom(f"… {len(args) - MAX_TERMS} more")] if len(args) > MAX_TERMS else []
        phrase = call(op.func, shown + more)
        ops = self.recording.document.ops
        has_siblings = op.result or (op.index + 1 < len(ops) and ops[op.index + 1].result)
        return subscript(phrase, [atom(str(op.result), "constant")]) if has_siblings else phrase

    def _atom(self, quantity: Quantity) -> Phrase:
        return atom(self.name(quantity), "primal")

    def _with_writes(self, arg: Arg, show: Callable[[Quantity], Phrase]) -> Phrase:
        phrases = [show(quantity) for quantity in _sources(arg)]
        if len(phrases) > MAX_TERMS:
            phrases[MAX_TERMS:] = [atom(f"… {len(phrases) - MAX_TERMS} more")]
        return call(UPDATED, phrases) if arg.writes else phrases[0]

    def _caption(self, quantity: Quantity) -> str:
        record = quantity.record(self.recording)
        return record.label if isinstance(record, OpRecord) else f"{record.kind} {record.address}"

    def _symbol(self, arg: Arg) -> Phrase:
        if arg.is_tensor:
            return self._with_writes(arg, self._atom)
        with suppress(ValueError):
            # A constant is part of the formula, which `number_format` must not round to nothing.
            if "." in (arg.text or ""):
                return self.writer.constant(float(arg.text or ""))
        return atom(arg.text or "", "constant")

    def _number(self, arg: Arg) -> Phrase:
        if not arg.is_tensor:
            return self._symbol(arg)
        with suppress(ValueUnavailableError):
            return self.writer.value(operand_value(self.recording, arg), "primal")
        return self.writer.value(None, "primal")

    def _adjoint(self, quantity: Quantity) -> torch.Tensor | None:
        with suppress(ValueUnavailableError):
            return quantity.adjoint(self.recording)
        return None


def _common_module(addresses: list[str]) -> str:
    """The path of the module that holds them all, with its final dot."""
    levels = zip(*(address.split(".")[:-1] for address in addresses), strict=False)
    return "".join(f"{names[0]}." for names in takewhile(lambda n: len(set(n)) == 1, levels))


def _is_boundary(recording: Recording, op: OpRecord) -> bool:
    """Whether it reads a value that has a gradient, yet can pass none back."""
    operands = (quantity_of(arg).record(recording) for arg in op.args if arg.is_tensor)
    tracked = op.requires_grad or is_custom(op)
    return not tracked and "float" in op.dtype and any(record.grad for record in operands)


def _is_update(recording: Recording, op: OpRecord) -> bool:
    """Whether it writes to a leaf of autograd, which torch allows only out of its sight."""
    document, step = recording.document, op
    while step.mutates is not None:
        arg = step.args[step.mutates]
        if arg.param is not None:
            return document.params[arg.param].requires_grad
        step = document.ops[arg.op or 0]
    return step.kind == "input" and step.requires_grad and hands_on(recording, op) is not None


def _sources(arg: Arg) -> list[Quantity]:
    """The value that an operand started as, and then the writes to it through other views."""
    return [quantity_of(arg), *(Quantity("op", write.op) for write in arg.writes)]


def _arg_for(quantity: Quantity) -> Arg:
    return (
        Arg("", op=quantity.position) if quantity.kind == "op" else Arg("", param=quantity.position)
    )


def _key(role: Role, quantity: Quantity) -> str:
    return f"{role}-{quantity.kind}{quantity.position}"


def _chain(*sides: Phrase) -> Equation:
    """Leaves out a side that only repeats the next, as in `= 1 = 1`."""
    texts = [*map(str, sides), None]
    return tuple(side for at, side in enumerate(sides) if texts[at] != texts[at + 1])
