"""Plain descriptions that own no memory: dtypes, devices, shapes, quantization and formats."""
