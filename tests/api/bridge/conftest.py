from support.exporting import operators_read_once  # noqa: F401
