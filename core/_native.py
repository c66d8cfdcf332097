"""Python prefers the compiled module of this name. This file shows its place to import-linter."""

raise ImportError("tensorway's native module is not built for this Python. Install the package with pip.")
