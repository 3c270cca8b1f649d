"""What can go wrong."""


class ModelError(ValueError):
    """A file that is damaged, is past a limit, or needs something that the importer lacks."""


class InputError(ValueError):
    """Inputs that are not those that the model declares."""
