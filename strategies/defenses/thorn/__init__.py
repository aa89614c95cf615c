"""Our own defense: what it measures, how it judges, and its rule."""

from fedthorn.strategies.defenses.thorn.rule import Thorn as Thorn
