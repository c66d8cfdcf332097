"""SharedPool: tensors in memory that several processes map."""
