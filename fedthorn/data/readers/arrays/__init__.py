"""Reading NumPy's files, and preparing their arrays for a model.

An exported model carries a copy of this package, so its modules import each other by relative
names, and nothing else of fedthorn.
"""
