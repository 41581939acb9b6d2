"""The settings of a report. This module is light, because `tl.options` imports it."""

from dataclasses import dataclass, fields

from torchlens_nb.records.errors import UsageError

_LEAST = {"thumbnail_cells": 1}


@dataclass(frozen=True, kw_only=True)
class HtmlReportOptions:
    """What a report may hold. Whatever a budget leaves out is counted in the report."""

    # Remove every value: thumbnails, statistics, and data quoted in arguments, code and messages.
    share_safe: bool = False
    # Leave out the timestamp, so that the same trace always gives the same bytes.
    deterministic: bool = False
    # Levels of modules that the graph opens. None opens as many as stay readable.
    depth: int | None = None
    max_array_sites: int = 24
    # Of all thumbnails together, as they are embedded.
    max_array_bytes: int = 2_000_000
    # Cells in one thumbnail; a larger tensor is pooled.
    thumbnail_cells: int = 4096
    max_graph_nodes: int = 300
    max_op_rows: int = 10_000
    max_module_rows: int = 500

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), _LEAST.get(field.name, 0)
            if field.type is bool:
                if not isinstance(value, bool):
                    raise UsageError(f"{field.name} must be True or False, not {value!r}")
            elif value is not field.default and (type(value) is not int or value < least):
                raise UsageError(f"{field.name} must be an integer from {least} up, not {value!r}")
