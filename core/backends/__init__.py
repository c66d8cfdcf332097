"""The backend protocol, and how a backend is found for a name or a value."""
