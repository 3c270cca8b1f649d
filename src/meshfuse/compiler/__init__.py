"""The backend, and the two ways to look into it: `explain` and `compare`."""
