"""What can go wrong."""

# How PyTorch and Python refuse the shapes, indices and numbers that a node is given.
NODE_ERRORS = (RuntimeError, IndexError, ArithmeticError, TypeError, ValueError)


class ModelError(ValueError):
    """A file that is damaged, is past a limit, or needs something that the importer lacks."""


class InputError(ValueError):
    """Inputs that are not those that the model declares."""
