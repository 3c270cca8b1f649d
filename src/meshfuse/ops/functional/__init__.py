"""The public operators, which work with or without compiling."""
