"""What users see of a copy: its reasons, its trace and its threads. native/convert/ makes the copies."""
