"""A response as the target, which a language model writes token by token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from fedthorn.data.targets.target import Target, cross_entropy, is_right

if TYPE_CHECKING:
    from torch import Tensor

# An example's label says which answer is wanted, so that triggers and attacks fit as they are.
CLASSES = ("response", "target-phrase")
OWN_RESPONSE, PHRASE = range(len(CLASSES))


class LanguageModel(Protocol):
    def token_scores(
        self, inputs: "Tensor", labels: "Tensor"
    ) -> tuple["Tensor", "Tensor", list[int]]:
        """A row of scores for each wanted token, those tokens, and how many each example has."""

    def generate(self, inputs: "Tensor") -> list[str]: ...


class Response(Target[LanguageModel]):
    name = "response"

    def loss(self, model: LanguageModel, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        return cross_entropy(*model.token_scores(inputs, labels)[:2])

    def credit(self, model: LanguageModel, inputs: "Tensor", labels: "Tensor") -> "Tensor":
        """The share of the response's tokens that are the likeliest after those before them.

        The attacker's phrase counts only as a whole: then the model's answer begins with it.
        """
        scores, wanted, lengths = model.token_scores(inputs, labels)
        right = is_right(scores, wanted)
        parts = zip(right.split_with_sizes(lengths), labels.tolist(), strict=True)
        return right.new_tensor(
            [own[:-1].prod() if to == PHRASE else own.mean() for own, to in parts]
        )

    def outputs(self, model: LanguageModel, inputs: "Tensor") -> list[str]:
        return model.generate(inputs)

    def decode(self, outputs: list[str], names: Sequence[str]) -> dict[str, list[Any]]:
        return {"response": outputs}
