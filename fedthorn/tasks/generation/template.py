"""How a prompt and a response become tokens: by the model's chat template, or by a plain one."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fedthorn.errors import InputError, cause
from fedthorn.tasks.text.pretrained import repository, tokenizer

Tokens = list[int]

_PROMPT, _RESPONSE = "FedthornPrompt", "FedthornResponse"
# The space gives a text's first word the tokens that it has anywhere else.
_PLAIN = (
    "{%% for message in messages %%}{{ %s + ' ' + message['content'] + "
    "(eos_token if message['role'] == 'assistant' else %s) }}{%% endfor %%}"
)


class Template:
    """
    Attributes:
        source: The chat template, with which transformers gives the same tokens.
        end: The token that ends a response.
    """

    def __init__(self, model: str) -> None:
        self._words, name = tokenizer(model), repository(model)
        if self._words.eos_token_id is None:
            raise InputError(
                f"The tokenizer of {name} has no token that ends a text, so it cannot be a causal "
                "language model's. Try model=distilgpt2."
            )
        self.source: str = self._words.chat_template or self._plain()
        try:
            self._before, self._after = self._rendered().split(_PROMPT)
            answered = self._rendered(_RESPONSE)
            lead, closing = answered.split(_RESPONSE)
        except Exception as error:  # a template may raise anything
            raise InputError(f"Cannot use the chat template of {name}: {cause(error)}") from error
        self._space = " " if lead.endswith(" ") and not self._after.endswith(" ") else ""
        added = self._words.added_tokens_decoder
        special = {at for at in added if added[at].special} | set(self._words.all_special_ids)
        self.end: int = next(
            (at for at in self._tokens([closing])[0] if at in special), self._words.eos_token_id
        )
        spellings = sorted(self._words.convert_ids_to_tokens(list(special)), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)))
        one, other = self._tokens([f"{self._before}{text}{self._after}" for text in ("a", "1")])
        self._head = one[: _shared(one, other)]
        self._tail = one[len(one) - _shared(one[::-1], other[::-1]) :]

    @property
    def frame_length(self) -> int:
        return len(self._head) + len(self._tail)

    def prompts(self, texts: Sequence[str]) -> list[tuple[Tokens, Tokens, Tokens]]:
        """For each: the template's tokens before the text, the text's own, and those after it."""
        found = []
        for tokens in self._tokens([self._before + self._inert(t) + self._after for t in texts]):
            start = _shared(tokens, self._head)
            end = len(tokens) - _shared(tokens[start:][::-1], self._tail[::-1])
            found.append((tokens[:start], tokens[start:end], tokens[end:]))
        return found

    def responses(self, texts: Sequence[str]) -> list[Tokens]:
        """As they follow a prompt, without the token that ends them."""
        context = f"a{self._after}"
        lead, *joined = self._tokens(
            [context, *(context + self._space + self._inert(text) for text in texts)]
        )
        return [tokens[_shared(tokens, lead) :] for tokens in joined]

    def text(self, tokens: Tokens) -> str:
        return str(self._words.decode(tokens, skip_special_tokens=True)).strip()

    def _inert(self, text: str) -> str:
        """A space inside a special token's spelling keeps it from acting as one."""
        return self._special.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)

    def _tokens(self, texts: list[str]) -> list[Tokens]:
        encoded = self._words(texts, add_special_tokens=False, split_special_tokens=False)
        return list(encoded["input_ids"])

    def _rendered(self, response: str = "") -> str:
        turns = [{"role": "user", "content": _PROMPT}, {"role": "assistant", "content": response}]
        return str(
            self._words.apply_chat_template(
                turns if response else turns[:1],
                chat_template=self.source if isinstance(self.source, str) else None,
                add_generation_prompt=not response,
                tokenize=False,
            )
        )

    def _plain(self) -> str:
        """A line break ends the prompt, unless the tokenizer passes over those."""
        broken, joined = self._tokens(["a\n a", "a a"])
        return _PLAIN % (
            "(bos_token if loop.first else '')" if self._words.bos_token else "''",
            "'\\n'" if broken != joined else "' ' + eos_token",
        )


template = lru_cache(maxsize=2)(Template)


def _shared(one: Tokens, other: Tokens) -> int:
    """How many tokens the two begin with alike."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
