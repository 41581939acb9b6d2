"""The settings of a report. This module is light, because `tl.options` imports it."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, TypeVar

from torchlens_nb.errors import UsageError

if TYPE_CHECKING:
    from torchlens_nb.export.report.ranks import Ranks
    from torchlens_nb.records.selectors import Selector

T = TypeVar("T")
ArrayPolicy = Literal["frontier", "flagged", "none"]
GraphPolicy = Literal["collapsed", "flat", "none"]


def _option(default: T, text: str, least: int = 0) -> T:
    """The text is also the help of the command's flag."""
    return field(default=default, metadata={"help": text, "least": least})


@dataclass(frozen=True, kw_only=True)
class HtmlReportOptions:
    """What a report may hold. Whatever a budget leaves out is counted in the report."""

    share_safe: bool = _option(False, "remove every value, also from arguments and messages")
    deterministic: bool = _option(False, "leave out the time, so that a trace gives the same bytes")
    depth: int | None = _option(None, "levels of modules to open (default: what stays readable)")
    max_array_sites: int = _option(24, "the most tensors that get a thumbnail")
    max_array_bytes: int = _option(2_000_000, "the most bytes of all thumbnails together")
    thumbnail_cells: int = _option(4096, "the most cells of a thumbnail; more are pooled", least=1)
    max_graph_nodes: int = _option(1000, "the most nodes of the static graph")
    max_op_rows: int = _option(12_000, "the most rows of the op table")
    max_module_rows: int = _option(500, "the most rows of the module index")
    max_explorer_ops: int = _option(50_000, "the most ops for which the explorer is embedded")

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value, least = option.name, getattr(self, option.name), option.metadata["least"]
            if option.type is bool:
                if not isinstance(value, bool):
                    raise UsageError(f"{name} must be True or False, not {value!r}")
            elif value is not option.default and (type(value) is not int or value < least):
                raise UsageError(f"{name} must be an integer from {least} up, not {value!r}")


@dataclass(frozen=True)
class ReportRequest:
    """All that `tl.export.html` or the command was asked. A result uses what applies to it."""

    arrays: "ArrayPolicy | Selector" = "frontier"
    graph: GraphPolicy = "collapsed"
    options: HtmlReportOptions = HtmlReportOptions()
    # The traces of all the processes of a job, when the command was given several.
    ranks: "Ranks | None" = None
