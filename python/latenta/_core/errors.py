class UnsupportedError(ValueError):
    """A model or an option that latenta cannot compute."""
