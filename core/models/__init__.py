"""The protocol for running models, and how a runtime is found for one."""
