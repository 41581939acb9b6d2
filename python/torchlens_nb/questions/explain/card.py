"""The worked example as HTML and as text.

What carries meaning is styled inline, with tints that suit a light and a dark page, so it survives
an untrusted notebook. The style sheet and the script only add the switches and the focus.
"""

from html import escape
from importlib.resources import files

from torchlens_nb.questions.explain.notation import Phrase, Role, TextRun
from torchlens_nb.questions.explain.steps import Equation, StepCard, Term, WorkedExample

# For each role: its name, its tint, a line that tells it apart without colour, and its meaning.
ROLES: dict[Role, tuple[str, str, str, str]] = {
    "primal": ("primal", "66,133,220", "border-bottom:2px solid", "a value of the forward pass"),
    "constant": ("constant", "130,138,150", "font-style:italic;border:0 solid", "has no adjoint"),
    "local": (
        "local derivative",
        "40,160,115",
        "border-bottom:2px dotted",
        "how one op's result moves with one operand",
    ),
    "contribution": (
        "contribution",
        "150,105,215",
        "border:1px dashed",
        "one use's share: the consumer's adjoint times the local derivative",
    ),
    "adjoint": (
        "adjoint",
        "220,125,40",
        "border-bottom:3px double",
        "how the loss moves with a value: the sum of its contributions",
    ),
}
_RULE = "1px solid rgba(128,136,150,0.3)"
_TAG = f"border:{_RULE};border-radius:9px;padding:0 7px;font-size:11px"
_FAINT = "font-size:12px;opacity:0.72"
_MATRIX = (
    "display:grid;gap:0 9px;text-align:right;white-space:nowrap;font-size:12px;line-height:1.45;"
    "border:solid;border-width:0 1px;border-radius:5px;padding:1px 5px;margin:2px 0"
)
_MATHBOOK = "font-family:'STIX Two Text',Cambria,'Noto Serif','DejaVu Serif',serif;font-size:15px"
_CODE = "font-family:ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;font-size:13px"


def asset(name: str) -> str:
    return files("torchlens_nb").joinpath("questions", "explain", name).read_text("utf-8")


def explain_html(steps: WorkedExample, book: bool) -> str:
    """The example without its style sheet and script."""
    font = f"{_MATHBOOK if book else _CODE};line-height:1.9"
    formulas = "".join(f"<div>{_equation(formula)}</div>" for formula in steps.formulas)
    given = "".join(
        f'<span class="tlx-card" data-key="{card.key}" title="{escape(card.caption)}" '
        f'style="display:inline-block;margin-right:22px">{_equation(card.equation)}</span> '
        for card in steps.given
    )
    sides = [("Forward", "each op, in order", steps.forward, "primal", 320)]
    switches = ""
    if steps.backward:
        sides.append(("Backward", "each adjoint, in reverse", steps.backward, "adjoint", 460))
        switches = '<div class="tlx-switches" data-idle></div>'
    columns = "".join(
        f'<div class="tlx-side" data-side="{title}" '
        f'style="flex:{width} 1 {width}px;min-width:0;overflow-x:auto">'
        f"{_heading(title, hint)}{''.join(_card(card, role, font) for card in cards)}</div>"
        for title, hint, cards, role, width in sides
    )
    notes = "".join(f'<div style="{_FAINT}">{escape(note)}</div>' for note in steps.notes)
    return (
        '<div class="tlx" style="font-family:system-ui,sans-serif;font-size:13px;max-width:1180px;'
        'overflow-wrap:anywhere">'
        f'<div style="{font};font-size:{18 if book else 15}px">{formulas}</div>'
        f'<div style="{font};margin:4px 0">{given}</div>{notes}'
        f"{_legend(steps, font)}{switches}"
        f'<div style="display:flex;flex-wrap:wrap;gap:0 20px">{columns}</div></div>'
    )


def explain_text(steps: WorkedExample) -> str:
    def line(equation: Equation, *remarks: str) -> str:
        remark = "; ".join(filter(None, remarks))
        return " = ".join(map(str, equation)) + (f"   # {remark}" if remark else "")

    lines = [*map(line, steps.formulas), *(line(card.equation) for card in steps.given)]
    lines += [*steps.notes, "", "Forward"]
    lines += [f"  {line(card.equation, *card.tags)}" for card in steps.forward]
    lines += ["", "Backward"] if steps.backward else []
    for card in steps.backward:
        for term in card.terms:
            lines += [f"    {line(term.local)}"] if term.local else []
            lines.append(f"    {line(term.contribution, term.caption, term.note)}")
        lines.append(f"  {line(card.equation, *card.tags, card.note)}")
    return "\n".join(lines)


def _card(card: StepCard, role: str, font: str) -> str:
    tint = ROLES["adjoint" if role == "adjoint" else "primal"][1]
    tags = "".join(f' <b style="{_TAG}">{escape(tag)}</b>' for tag in card.tags)
    needs = f' data-needs="{" ".join(sorted(card.needs))}"' if role == "adjoint" else ""
    return (
        f'<div class="tlx-card" data-key="{card.key}"{needs} style="border:{_RULE};'
        f'border-left:3px solid rgb({tint});border-radius:6px;padding:6px 12px;margin:0 0 8px">'
        f'<div><span style="{_FAINT}">{escape(card.caption)}</span>{tags}{_note(card.note)}</div>'
        f"{''.join(_term(term, font) for term in card.terms)}"
        f'<div style="{font}">{_equation(card.equation)}</div></div>'
    )


def _term(term: Term, font: str) -> str:
    lines = "".join(
        f'<div style="{font}">{_equation(equation)}</div>'
        for equation in (term.local, term.contribution)
        if equation
    )
    return (
        f'<div style="border-left:{_RULE};margin:4px 0 6px 2px;padding-left:12px">'
        f'<span style="{_FAINT}">{escape(term.caption)}</span>{_note(term.note)}{lines}</div>'
    )


def _legend(steps: WorkedExample, font: str) -> str:
    """Each role is illustrated by a line of this very computation."""
    examples: dict[Role, Equation] = {}
    for card in steps.forward:
        examples.setdefault("primal", (card.equation[0], card.equation[-1]))
        for run in (run for run in card.equation[1].runs if run.role == "constant"):
            examples.setdefault("constant", (Phrase((run._replace(raised=False),)),))
    worked = [(card, term) for card in steps.backward for term in card.terms]
    if worked:
        # The fullest case: a derivative with a formula, in an adjoint that is a sum.
        card, term = max(worked, key=lambda pair: (len(pair[1].local), len(pair[0].terms)))
        examples |= {"local": term.local, "contribution": term.contribution}
        examples["adjoint"] = card.equation
    cell = "text-align:left;padding:0 18px 0 0;background:none"
    rows = "".join(
        f'<tr style="background:none"><td style="{cell};white-space:nowrap">'
        f'{_run(TextRun(name, role))}</td><td style="{cell};{_FAINT}">{meaning}</td>'
        f'<td style="{cell};{font}">{_equation(examples[role])}</td></tr>'
        for role, (name, _, _, meaning) in ROLES.items()
        if examples.get(role)
    )
    # With matrices it would fill the first screen.
    is_short = "grid-template-columns" not in rows
    return (
        f'<details{" open" * is_short} style="margin:10px 0"><summary><b>Legend</b>'
        f"{_note('from this example')}</summary>"
        f'<table style="margin:0;table-layout:auto;color:inherit">{rows}</table></details>'
    )


def _heading(title: str, hint: str) -> str:
    return f'<div style="margin:12px 0 6px"><b>{title}</b>{_note(hint)}</div>'


def _note(text: str) -> str:
    return f' <span style="{_FAINT}">· {escape(text)}</span>' if text else ""


def _equation(equation: Equation) -> str:
    """Lines break between the sides before they break inside one."""
    sides = ["".join(map(_run, side.runs)) for side in equation]
    pieces = [" = ".join(sides[:2]), *(f"= {side}" for side in sides[2:])]
    return " ".join(f'<span style="display:inline-block">{piece}</span>' for piece in pieces)


def _run(run: TextRun) -> str:
    text = escape(run.text)
    if run.rows:
        cells = "".join(f"<span>{escape(cell)}</span> " for row in run.rows for cell in row)
        columns = f"grid-template-columns:repeat({len(run.rows[0])},auto)"
        text = f'<span style="{_MATRIX};{columns}">{cells}</span>'
    if run.role:
        name, tint, line, _ = ROLES[run.role]
        style = f"background:rgba({tint},0.16);{line} rgb({tint});border-radius:3px;padding:0 3px"
        if run.rows or run.text.startswith("["):
            style += ";display:inline-block;vertical-align:middle;margin:2px 0;line-height:1.3"
        text = f'<span title="{name}" style="{style}">{text}</span>'
    return f"<sup>{text}</sup>" if run.raised else text
