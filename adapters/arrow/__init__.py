"""Apache Arrow: its arrays, and through it the columns and tables of other libraries."""

from tensorway.adapters.arrow.backend import BACKEND
from tensorway.adapters.arrow.columns import column, columns_of

__all__ = ["BACKEND", "column", "columns_of"]
