"""Many requests in one model call: collate, split and the Batcher."""
