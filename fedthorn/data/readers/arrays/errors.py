"""An export replaces this file with a copy of `fedthorn.errors`."""

from fedthorn.errors import InputError, cause, printable

__all__ = ["InputError", "cause", "printable"]
