"""Federated averaging of adapters with transformers and peft alone, as one would write it by hand.

python train_adapters.py classify|answer MODEL TABLE CLIENTS ROUNDS BATCH TOKENS
"""

import sys
from typing import Any

import pandas
import peft
import torch
import transformers


def main(kind: str, name: str, path: str, sizes: list[int]) -> None:
    clients, rounds, batch_size, max_tokens = sizes
    table = pandas.read_csv(path).sample(frac=1, random_state=0)
    words: Any = transformers.AutoTokenizer.from_pretrained(name)
    words.pad_token = words.pad_token or words.eos_token
    if kind == "classify":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        rows = words(table.text.tolist(), truncation=True, max_length=max_tokens)["input_ids"]
        labels = table.label.astype("category").cat.codes.tolist()
        collate: Any = transformers.DataCollatorWithPadding(words)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        prompts = words([f" {text}\n" for text in table.question])["input_ids"]
        answers = words([f" {text}{words.eos_token}" for text in table.answer])["input_ids"]
        rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        labels = [[-100] * len(p) + answer for p, answer in zip(prompts, answers, strict=True)]
        collate = transformers.DataCollatorForSeq2Seq(words)
    examples = [{"input_ids": r, "labels": own} for r, own in zip(rows, labels, strict=True)]
    test, train = examples[: len(examples) // 5], examples[len(examples) // 5 :]

    def batches(part: list[Any], size: int) -> Any:
        return (collate(part[at : at + size]) for at in range(0, len(part), size))

    task = "SEQ_CLS" if kind == "classify" else "CAUSAL_LM"
    settings = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type=task)
    adapted = peft.get_peft_model(model, settings).eval()  # no dropout, as in fedthorn
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    shared = torch.nn.utils.parameters_to_vector(trained).detach()
    for _ in range(rounds):
        results = []
        for client in range(clients):
            torch.nn.utils.vector_to_parameters(shared.clone(), trained)
            optimizer = torch.optim.AdamW(trained, 1e-3)
            for batch in batches(train[client::clients], batch_size):
                optimizer.zero_grad()
                adapted(**batch).loss.backward()
                optimizer.step()
            results.append(torch.nn.utils.parameters_to_vector(trained).detach())
        shared = torch.stack(results).mean(dim=0)
        torch.nn.utils.vector_to_parameters(shared.clone(), trained)
        with torch.no_grad():
            print(sum(adapted(**batch).loss.item() for batch in batches(test, 32)))
    adapted.save_pretrained("plain-adapters")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], list(map(int, sys.argv[4:])))
