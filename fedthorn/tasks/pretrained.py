from fedthorn.tasks.text.pretrained import tokenised, tokenizer, word_tokens

__all__ = ["tokenised", "tokenizer", "word_tokens"]
