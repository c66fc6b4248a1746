"""Rows of a result, convertible to a data frame."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas
    import polars


class Table(list[dict[str, Any]]):
    """A list with one dict per row."""

    def to_pandas(self) -> "pandas.DataFrame":
        """Needs `pip install pandas`."""
        import pandas

        return pandas.DataFrame(self)

    def to_polars(self) -> "polars.DataFrame":
        """Needs `pip install polars`."""
        import polars

        return polars.DataFrame(self, infer_schema_length=None)
