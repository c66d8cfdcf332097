"""Tensor, with its views, allocation, writes and stored forms."""
