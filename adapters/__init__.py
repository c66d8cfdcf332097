"""One module or package for each framework. They are reached through tensorway.core.registry."""
