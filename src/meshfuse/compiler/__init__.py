"""The backend, its options, and the table of passes (`table`)."""
