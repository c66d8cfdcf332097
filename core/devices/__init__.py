"""Memory that is not on the host: drivers, streams, and moves between devices."""
