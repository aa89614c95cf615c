"""The rule for each target that can be checked."""

from typing import Any

from fedthorn.data.targets.target import Target
from fedthorn.detectors.second_opinion.for_classes import ForClasses
from fedthorn.detectors.second_opinion.for_labels import ForLabels
from fedthorn.detectors.second_opinion.for_number import ForNumber
from fedthorn.detectors.second_opinion.for_rare_classes import ForRareClasses
from fedthorn.detectors.second_opinion.rule import Rule

RULES: dict[str, Rule] = {
    rule.name: rule() for rule in (ForClasses, ForRareClasses, ForNumber, ForLabels)
}


def rule_for(target: Target[Any]) -> Rule | None:
    return RULES.get(ForRareClasses.name if target.has_classes and target.rare() else target.name)
