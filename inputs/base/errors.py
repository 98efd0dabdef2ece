"""The errors that towerfeed raises."""


class DataError(ValueError):
    """The data is damaged, ambiguous or not what it was said to be."""


class MissingDataError(DataError, FileNotFoundError):
    """A file or folder is not there."""


class UnknownContent(ValueError):
    """Something has no key by which results could be stored. The message says what and why."""


class GeneratorError(RuntimeError):
    """The user's function raised. `__cause__` is its exception."""
