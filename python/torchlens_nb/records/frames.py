"""Tables for pandas, which is optional and so is imported here alone, when a table is asked for."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchlens_nb.errors import TorchLensError


class PandasMissingError(TorchLensError, ImportError):
    """`to_pandas()` was called where pandas is not installed."""


def data_frame(data: Mapping[str, Any] | Iterable[Any], *, columns: list[Any] | None = None) -> Any:
    """A `pandas.DataFrame`, from columns by name or from rows."""
    try:
        import pandas
    except ModuleNotFoundError as error:
        message = "to_pandas() needs pandas; install it with `pip install pandas`"
        raise PandasMissingError(message, name=error.name) from error
    return pandas.DataFrame(data, columns=columns)
