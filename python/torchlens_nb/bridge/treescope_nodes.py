"""How a trace or record looks inside a dict or list that treescope renders.

It is a foldable summary of plain strings and numbers. No record is handed back to treescope, which
would walk the whole graph and every tensor in it.
"""

from typing import Any

from treescope import rendering_parts as parts

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.cards.blocks import clip
from torchlens_nb.cards.proof import notices_of, proof_facts
from torchlens_nb.results.assessments import Health, Verification
from torchlens_nb.results.module import Module
from torchlens_nb.results.op import Layer, Op
from torchlens_nb.results.param import Param
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.survey import headline_of, survey_of

HANDLED: tuple[type, ...] = (Trace, Op, Layer, Param, Module, Health, Verification)
MAX_KEYS = 12
MAX_LINES = 4


def card_part(node: Any) -> Any:
    """The object's own card, and its text where there is no HTML."""
    card = node.card()
    # Treescope measures the frame's height at no width, where free text would wrap word by word.
    page = f'<div style="width: 760px; font: 13px system-ui, sans-serif">{card}</div>'
    return parts.embedded_iframe(page, parts.text(card.text))


def render_node(node: Any, path: str | None) -> Any:
    # The root of a rendering has the empty path.
    if path == "":
        return card_part(node)
    try:
        if isinstance(node, Trace):
            return _trace(node, path)
        heading, *rows = node.card(root=path and f"{path}.trace").text.splitlines()
        return _folded(heading, [_line(row.strip()) for row in rows], path)
    except Exception:
        # A card never raises, and says what is wrong.
        return card_part(node)


def _trace(trace: Trace, path: str | None) -> Any:
    verdict = verdict_of(trace.recording)
    fields = {"ops": len(trace), "num_params": trace.num_params, "flops": trace.flops}
    proof = " · ".join(fact.text for fact in proof_facts(trace.recording))
    lines = [*verdict.details, *map(str, survey_of(trace.recording, for_card=True).findings)]
    rows = [_line(text) for text in (*lines[:MAX_LINES], f"PROOF {proof}")]
    rows.append(_line(", ".join(f"{name}={value:_}" for name, value in fields.items())))
    notices = notices_of(trace.recording)
    rows += [_line(f"NOTICE {notice}") for notice in notices[:MAX_LINES]]
    if len(notices) > MAX_LINES:
        rows.append(_line(f"notices shown {MAX_LINES} of {len(notices)}"))
    keys = [_key(label, path) for label in _key_labels(trace)]
    rows.append(_folded(f"keys, shown {len(keys)} of {len(trace):,}", keys))
    return _folded(f"Trace({clip(trace.name, 40)}) {headline_of(trace.recording)}", rows, path)


def _key_labels(trace: Trace) -> list[str]:
    """The ops that the verdict names, and then those at both ends of the run."""
    ops = trace.recording.document.ops
    ends = [end for step in range(min(MAX_KEYS, len(ops))) for end in (step, len(ops) - 1 - step)]
    named = [op.index for op in (trace.failed_op, trace.health.first_bad) if op is not None]
    return [ops[index].label for index in sorted(list(dict.fromkeys(named + ends))[:MAX_KEYS])]


def _key(label: str, path: str | None) -> Any:
    expression = f"{path}[{label!r}]" if path else None
    return parts.build_one_line_tree_node(expression or repr(label), path=expression)


def _folded(heading: str, rows: list[Any], path: str | None = None) -> Any:
    """Folded it shows only its heading, where treescope's own nodes put all on one line."""
    return parts.build_custom_foldable_tree_node(
        label=_line(heading),
        contents=parts.fold_condition(
            expanded=parts.siblings(parts.build_copy_button(path), parts.indented_children(rows))
        ),
        path=path,
    )


def _line(text: str) -> Any:
    return parts.text(clip(text, 300))
