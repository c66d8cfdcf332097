"""The Open Inference Protocol: its requests and responses, as bytes and as tensors."""
