"""The settings of captures and reports."""

from torchlens_nb.export.options import HtmlReportOptions
from torchlens_nb.records.options import CaptureOptions

__all__ = ["CaptureOptions", "HtmlReportOptions"]
