"""The summary as a table that fits a budget of rows, opened where the work is."""

import heapq
from collections.abc import Sequence

from torchlens_nb.analysis.summary import SummaryRow, SummaryTable
from torchlens_nb.cards.blocks import Line, Sheet, Span, Table, Text, clip, joined
from torchlens_nb.cards.numbers import amount, byte_size, flop_count
from torchlens_nb.records.metrics import FLOPS, METRICS, OUTPUT_BYTES, SECONDS, Metric
from torchlens_nb.records.wording import counted, shown

FIRST_COLUMNS = ("module", "type", "output", "parameters")
NUMBERS_FROM = 3
MAX_ROWS = 150
MAX_INDENT = 12
FUNCTIONS_SHOWN = 6


def summary_sheet(name: str, table: SummaryTable, max_rows: int = MAX_ROWS) -> Sheet:
    rows = choose_rows(table, max_rows)
    totals = [
        f"{counted(table.num_params, 'parameter')} ({table.trainable_params:,} trainable)",
        flop_count(table.flops),
        f"{byte_size(table.output_bytes)} of op outputs",
        f"rows {shown(len(rows), len(table.rows))}" if len(rows) < len(table.rows) else "",
    ]
    notes = [Line(Span(note, "note")) for note in footnotes(table, rows)]
    return Sheet(f"Summary of {name}", [Line(joined(totals)), rows_table(rows), *notes])


def choose_rows(table: SummaryTable, budget: int) -> list[SummaryRow]:
    """Opens the busiest modules first, each with all its children or not at all."""
    rows = table.rows
    children: list[list[int]] = [[] for _ in rows]
    latest: dict[int, int] = {}
    for index, row in enumerate(rows):
        latest[row.depth] = index
        if row.depth:
            children[latest[row.depth - 1]].append(index)
    chosen = [0]
    closed = [(0.0, 0, 0, 0)]
    while closed:
        *_, index = heapq.heappop(closed)
        # An only child says little more than its parent, so it is opened along with it.
        wrappers = []
        while len(inside := children[index]) == 1 and children[index := inside[0]]:
            wrappers.append(index)
        room = max(budget - len(chosen), 0)
        # The root's own children are worth showing even in part.
        if len(wrappers) + len(inside) <= room or len(chosen) == 1:
            chosen += [*wrappers, *inside][:room]
            for child in inside[:room]:
                row = rows[child]
                work = row.metrics.get(SECONDS.name) or row.flops
                heapq.heappush(closed, (-work, -row.ops, -row.params, child))
    return [rows[index] for index in sorted(chosen)]


def row_cells(row: SummaryRow) -> list[str]:
    """The texts under `columns_of(row)`, without the indent for `row.depth`."""
    name = clip(row.name, 36) or "(model)"
    if row.repeats > 1:
        name += f"–{clip(row.members[-1].rpartition('.')[2], 16)} ×{row.repeats:,}"
    kind = clip(row.type, 32)
    if row.calls > 1:
        kind += f", {row.calls:,} calls"
    elif not (row.calls or row.ops):
        kind += ", only its weights used" if row.used else ", not called"
    return [
        name,
        kind,
        "" if row.shape is None else clip(str(list(row.shape)), 40),
        f"{row.params:,}" if row.params else "–",
        *(_metric_cell(row, metric) for metric in _summed(row)),
        *([_rate_cell(row)] if SECONDS.name in row.metrics else []),
    ]


def columns_of(row: SummaryRow) -> list[str]:
    rate = ["FLOP/s"] if SECONDS.name in row.metrics else []
    return [*FIRST_COLUMNS, *(metric.heading for metric in _summed(row)), *rate]


def _summed(row: SummaryRow) -> list[Metric]:
    return [m for m in METRICS if m.adds_up_by == "sum" and m.name in row.metrics]


def _metric_cell(row: SummaryRow, metric: Metric) -> str:
    value = row.metrics[metric.name]
    text = amount(metric, value) if value else "–"
    if metric is not FLOPS:
        return text
    is_short = row.ops_without_formula and not (row.flops and row.depth)
    return _without_unit(text) + "*" * bool(is_short)


def _rate_cell(row: SummaryRow) -> str:
    return _without_unit(flop_count(row.flops_per_second)) if row.flops_per_second else "–"


def _without_unit(flops: str) -> str:
    return flops.removesuffix("FLOPs").strip()


def rows_table(rows: Sequence[SummaryRow]) -> Table:
    header = columns_of(rows[0])
    # A profile has four more columns, so sizes are left to `to_pandas()`.
    sizes = ("output", "parameters", OUTPUT_BYTES.heading)
    left_out = sizes if SECONDS.name in rows[0].metrics else ()
    kept = [at for at, name in enumerate(header) if name not in left_out]
    body: list[list[Text]] = []
    for row in rows:
        cells = row_cells(row)
        # Spaces that do not collapse keep the tree's shape where styles are removed.
        cells[0] = "\xa0" * 3 * min(row.depth, MAX_INDENT) + cells[0].replace(" ×", "\xa0×")
        body.append([cells[at] for at in kept])
    return Table([header[at] for at in kept], body, NUMBERS_FROM - bool(left_out))


def footnotes(table: SummaryTable, rows: Sequence[SummaryRow]) -> list[str]:
    folded = "A row marked ×N adds up N alike modules; the rows inside it describe the first."
    notes = [folded if any(row.repeats > 1 for row in rows) else "", _missing_flops(table)]
    return [note for note in notes if note]


def _missing_flops(table: SummaryTable) -> str:
    """Which ops the FLOPs leave out; "" when they leave out none."""
    missing = table.without_formula
    if not missing:
        return ""
    names = [f"{clip(func, 40)} ×{missing[func]:,}" for func in list(missing)[:FUNCTIONS_SHOWN]]
    cut = f" ({shown(len(names), len(missing))})" if len(names) < len(missing) else ""
    ops = counted(sum(missing.values()), "op")
    return f"* FLOPs leave out {ops} with no formula: {', '.join(names)}{cut}"
