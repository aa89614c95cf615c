"""Telling a stored class from a typed one."""

CLASS_KEYS = ("source-class", "target-class")


class Position(int):
    """A class's place among the data's classes, from 0, even if a label is spelt the same."""
