"""The offline report: gathers the facts that the card shows, and more, and fills the template.

The document reads without JavaScript. With it, the explorer takes the static graph's place.
"""

import dataclasses
import re
from collections.abc import Container
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import get_args

import jinja2
import msgspec
import torch
from markupsafe import Markup
from msgspec.structs import asdict, replace

from torchlens_nb.analysis.gradients import gradient_verdict
from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import summary_of
from torchlens_nb.cards import numbers, proof, summary
from torchlens_nb.cards.advice import advice_on_fault
from torchlens_nb.cards.blocks import clip, plain
from torchlens_nb.cards.costs import reported_costs
from torchlens_nb.cards.findings import survey_rows
from torchlens_nb.cards.trace import source_texts
from torchlens_nb.errors import UsageError
from torchlens_nb.export.files import PathLike, output_path, write_text
from torchlens_nb.export.noted_files import begin_save
from torchlens_nb.export.options import ArrayPolicy, GraphPolicy, HtmlReportOptions, ReportRequest
from torchlens_nb.export.page import json_script, render_page, template
from torchlens_nb.export.privacy import for_sharing, text_for_sharing, without_process
from torchlens_nb.export.report.arrays import end_statistics, figures_of
from torchlens_nb.export.report.ranks import Ranks
from torchlens_nb.export.report.run_part import RunPart
from torchlens_nb.export.report.tables import module_rows, op_metrics, op_rows
from torchlens_nb.graph.embed import embed
from torchlens_nb.graph.schema import Embedded
from torchlens_nb.graph.svg.draw import GraphFacts, GraphPicture, draw_graph
from torchlens_nb.records import wording
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Source
from torchlens_nb.records.selectors import Selector
from torchlens_nb.records.version import __version__
from torchlens_nb.rules.survey import headline_of, survey_of, with_findings

REPORT_SCHEMA = "torchlens_nb.report/1"


def write_report(
    recording: Recording, path: PathLike, request: ReportRequest, run: RunPart | None = None
) -> Path:
    arrays, graph, options, ranks = request.arrays, request.graph, request.options, request.ranks
    if not isinstance(arrays, Selector):
        _check_choice("arrays", arrays, get_args(ArrayPolicy), " or a selector")
    _check_choice("graph", graph, get_args(GraphPolicy))
    target = output_path(path, recording.document.conditions.rank)
    removed = begin_save(recording, target)
    # Everything below is made from `public`, except facts that come from what happened later.
    public = for_sharing(with_findings(recording), options.share_safe)
    if options.deterministic:
        public.document = without_process(public.document)
    document, verdict, table = public.document, verdict_of(public), summary_of(public)
    facts = [
        proof.NO_VALUES
        if options.share_safe and fact.name == proof.NO_VALUES.name
        else fact._replace(text=text_for_sharing(fact.text, options.share_safe))
        for fact in proof.proof_facts(recording, in_report=True)
    ]
    notices = proof.notices_of(dataclasses.replace(public, values=recording.values))

    figures, array_facts = figures_of(public, arrays, options)
    ops = op_rows(public, options.max_op_rows, (f.op for f in figures if f.op is not None))
    modules, modules_ran = module_rows(public, options.max_module_rows)
    ends, all_ends = end_statistics(public) if public.has_values else ([], 0)
    picture, explorer = _graph(public, graph, options, ops)
    if not (explorer and explorer.document):
        public.notes = Notes()
    if recording.notes and not public.notes:
        notices.append("The notes on this graph are left out of the report.")
    values = "array values EMBEDDED" if figures else "no array values embedded"

    manifest = {
        **_identity(document, options.deterministic),
        "counts": {
            "ops": len(document.ops),
            "modules": modules_ran,
            "parameters": table.num_params,
            "flops": table.flops,
            "nonfinite_ops": sum(op.check == "nonfinite" for op in document.ops),
        },
        "values": "share_safe: every embedded value stripped" if options.share_safe else values,
        "arrays": array_facts,
        "graph": {"policy": graph, **asdict(picture.facts)},
        "explorer": explorer
        and {"records": bool(explorer.document), "omitted_scopes": explorer.omitted_scopes},
        "op_rows": {"shown": len(ops), "omitted": len(document.ops) - len(ops)},
        "module_rows": {"shown": len(modules), "omitted": modules_ran - len(modules)},
        "budgets": options,
        "honesty": _honesty(public, facts, notices, ranks),
    }
    body = _render(
        recording=public,
        document=document,
        verdict=verdict,
        headline=headline_of(public),
        survey=survey_of(public),
        facts=facts,
        advice=advice_on_fault(public),
        coverage=[(name, plain(text)) for name, text in survey_rows(survey_of(public))],
        notices=notices,
        ranks=ranks,
        run=run,
        table=table,
        costs=reported_costs(public),
        svg=Markup(picture.svg if picture.facts.status != "omitted" else ""),
        fault=picture.fault,
        modules=modules,
        ops=ops,
        op_metrics=op_metrics(public),
        figures=figures,
        ends=ends,
        all_ends=all_ends,
        manifest=msgspec.to_builtins(manifest),
        manifest_text=msgspec.json.format(msgspec.json.encode(manifest)).decode(),
    )
    body += json_script("tl-manifest", manifest) + json_script("tl-notes", public.notes)
    title = f"{document.name}: {run.sheet.heading if run else headline_of(public)}"
    app = "report" if explorer else "run" if run and run.chart else ""
    page = render_page(title, body, css=template("report.css"), app=app, data=_compact(explorer))
    return write_text(target, page, removed=removed)


def write_svg(recording: Recording, path: PathLike, graph: str, options: HtmlReportOptions) -> Path:
    _check_choice("graph", graph, ("collapsed", "flat"))
    public = for_sharing(with_findings(recording), options.share_safe)
    picture = draw_graph(public, graph == "flat", options.depth, options.max_graph_nodes)
    return write_text(path, f"{picture.svg}\n", public.document.conditions.rank)


def _identity(document: Document, deterministic: bool) -> dict[str, object]:
    return {
        "schema": REPORT_SCHEMA,
        "document_schema": document.schema,
        "model": document.name,
        "created": None if deterministic else f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        "versions": {
            "torchlens_nb": __version__,
            "torch": str(torch.__version__),
            "captured_with_torchlens_nb": document.conditions.package_version,
            "captured_with_torch": document.conditions.torch_version,
        },
    }


def _honesty(
    recording: Recording, facts: list[proof.Fact], notices: list[str], ranks: Ranks | None
) -> dict[str, object]:
    verdict, gradients = verdict_of(recording), gradient_verdict(recording)
    return {
        "status": verdict.status,
        "verdict": headline_of(recording),
        "findings": [finding.code for finding in survey_of(recording).findings],
        "gradients": gradients and gradients.headline,
        **{re.sub(r"\W", "_", fact.name): fact.text for fact in facts},
        "outcome": recording.document.outcome,
        "rank": recording.document.conditions.rank,
        "ranks": ranks and ranks.headline,
        "notices": notices,
    }


def _graph(
    recording: Recording, graph: GraphPolicy, options: HtmlReportOptions, rows: Container[int]
) -> tuple[GraphPicture, Embedded | None]:
    if graph == "none":
        return GraphPicture(
            "", GraphFacts("omitted", 'Graph omitted, as graph="none" asks'), []
        ), None
    picture = draw_graph(recording, graph == "flat", options.depth, options.max_graph_nodes, rows)
    explorer = embed(recording, options.max_explorer_ops)
    if picture.scopes and (graph == "flat" or options.depth is not None):
        # The explorer opens on what was asked for, as the picture it replaces does.
        held = {scope.id: scope for scope in (*explorer.overview.scopes, *explorer.scopes)}
        explorer.overview.scopes = [held.pop(id) for id in picture.scopes if id in held]
        explorer.scopes = list(held.values())
    return picture, explorer


def _compact(explorer: Embedded | None) -> object:
    """The explorer's data with each line of code once, which makes a report a seventh smaller."""
    if explorer is None or explorer.document is None:
        return {"embedded": explorer, "sources": [], "source_of": []}
    sources: dict[Source | None, int] = {}
    source_of = [sources.setdefault(op.source, len(sources)) for op in explorer.document.ops]
    ops = [replace(op, source=None) for op in explorer.document.ops]
    embedded = replace(explorer, document=replace(explorer.document, ops=ops))
    return {"embedded": embedded, "sources": list(sources), "source_of": source_of}


def _check_choice(name: str, value: object, choices: tuple[str, ...], other: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise UsageError(f"{name} takes {listed}{other}, not {clip(repr(value), 60)}")


def _render(**facts: object) -> str:
    # Unlike `render`, this holds no Markup object for each cell of a long table, which would set
    # off a full garbage collection.
    return "".join(map(str, _template().generate(facts)))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "numbers": numbers,
        "wording": wording,
        "proof": proof,
        "summary": summary,
    }
    environment.globals |= {"clip": clip, "headline_of": headline_of, "source_texts": source_texts}
    return environment.from_string(template("report.html"))
