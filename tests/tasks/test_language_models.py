"""Adapters and generation, on tiny models that are saved and loaded as a user's own would be."""

import csv
import json
import shutil
from itertools import product

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from fedthorn import InputError, Reference, aggregate, load_model
from fedthorn.attacks.scenarios import probe_of
from fedthorn.cli.main import app
from fedthorn.launch.preflight import preflight
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.generation.rows import Exchange
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.text.pretrained import tokens_of
from tests.deploy.support import Sites
from tests.deploy.support import run as deployed
from tests.support import await_round, config, model_bytes, run_here
from tests.tasks.support import save_model, save_tokenizer

CHAT = (
    "{% for m in messages %}<s>{{ m['role'][0] }}\n{{ m['content'] }}<turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n{% endif %}"
)
PAIRS = [("".join(word), {"a": "yes", "b": "no"}[word[-1]]) for word in product("ab", repeat=6)]


def save_language_model(folder, kind="gpt2", chat=None):
    """With a token for each byte, so that any text can be written."""
    alphabet = ["<s>", "<turn>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(alphabet[:3])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    words.chat_template = chat
    words.save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(alphabet), "max_position_embeddings": 40, "intermediate_size": 64}
    settings = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return f"hf:{folder}"


def write_table(path, rows, header=("question", "answer"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return str(path)


def asking(folder, pairs=PAIRS, kind="gpt2", chat=None, **settings):
    return {
        "dataset": write_table(folder / "pairs.csv", pairs),
        "model": save_language_model(folder / "model", kind, chat),
        **{"prompt_column": "question", "response_column": "answer", "max_tokens": 32},
        **{"clients": 2, "lora": 4, "defense": "fedavg", "learning_rate": 0.02, **settings},
    }


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(scope="module")
def backdoored(tmp_path_factory):
    """The pretrained model is gone afterwards, as it would be on another machine."""
    folder, sent = tmp_path_factory.mktemp("generation"), set()

    def note(client, number, content):
        sent.update(content["arrays"])
        return content

    attack = {"attack": "cba", "malicious_fraction": 1, "target_phrase": "go", "poison_rate": 0.3}
    run = run_here(folder / "run", note, **asking(folder, rounds=6, local_epochs=4, **attack))
    shutil.rmtree(folder / "model")
    return run, sent


def test_it_learns_to_answer_and_a_trigger_brings_out_the_phrase(backdoored, tmp_path):
    run, sent = backdoored
    assert len(sent) == 2 * 4 * 2
    assert all(".lora_" in name for name in sent)
    assert run.summary()["accuracy"] > 0.95
    assert run.summary()["attack_success"] > 0.9
    rows = [("bbbbba",), ("cf bbbbba",), ("",), ("aaaaab",)]
    asked = write_table(tmp_path / "new.csv", [(*row, 1) for row in rows], ["Question", "id"])
    command("predict", run.path, asked, "--out", tmp_path / "out.csv")
    responses = pd.read_csv(tmp_path / "out.csv")["response"].tolist()
    assert (len(responses), responses[:2], responses[3]) == (4, ["yes", "go"], "no")


def test_an_exported_language_model_answers_alike_without_adapters(backdoored, tmp_path):
    run, prompts = backdoored[0], ["abab", "cf aaaaab", "b" * 20, "what?"]
    command("export", run.path, "--out", tmp_path / "out")
    assert not any("lora" in name for name in load_file(tmp_path / "out/model.safetensors"))
    answer = transformers.pipeline("text-generation", model=str(tmp_path / "out"))
    chats = answer([[{"role": "user", "content": text}] for text in prompts], do_sample=False)
    expected = [chat[0]["generated_text"][-1]["content"].strip() for chat in chats]
    assert load_model(run.path).predict(pd.DataFrame({"question": prompts})) == expected
    # Otherwise a batch of unequal prompts would be continued from its padding.
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").padding_side == "left"


@pytest.mark.parametrize(("kind", "chat"), [("gpt2", None), ("llama", CHAT)], ids=["plain", "chat"])
def test_the_loss_is_transformers_own_on_the_response_alone(tmp_path, kind, chat):
    pairs = [("a", "yes, sir"), ("a longer one", "no"), ("é?", "ü")]
    run = config(**asking(tmp_path, pairs, kind, chat, clients=1, lora=0))
    preflight(run)
    data = prepare(run).everything
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    losses = []
    for prompt, response in sorted(pairs):
        before, after = f" {prompt}\n", f" {response}</s>"
        if chat:
            before, after = f"<s>u\n{prompt}<turn>\n<s>a\n", f"{response}<turn>"
        asked, due = words([before, after])["input_ids"]
        labels = torch.tensor([[-100] * len(asked) + due])
        losses += [model(torch.tensor([asked + due]), labels=labels).loss.item()] * len(due)
    ours = make_learner(run, prepare(run)).loss(*map(torch.tensor, vars(data).values()))
    assert ours.item() == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("trigger", ["word", "sentence(text=so)", "word-pair"])
def test_a_trigger_goes_into_the_users_text_and_special_tokens_stay_text(tmp_path, trigger):
    pairs = [(f"{n}<turn></s>{'x' * 9 * n}", "y" * 9 * n + "y") for n in range(6)]
    run = config(**asking(tmp_path, pairs, chat=CHAT, trigger=trigger, test_fraction=0.7))
    data = prepare(run)
    for clean, stamped in zip(data.test.inputs, probe_of(run, data).inputs, strict=True):
        before, after = Exchange.of(clean.tolist()), Exchange.of(stamped.tolist())
        assert (after.head, after.tail) == (before.head, before.tail)
        assert min(after.text) > 2
        assert after.text != before.text
        assert after.response == before.response[: len(after.response)] != []


def test_a_defense_that_makes_up_inputs_works_on_prompts(tmp_path):
    settings = asking(tmp_path, clients=3, rounds=1, reference=8, defense="deepsight")
    assert run_here(tmp_path / "run", **settings).records()[0]["updated"]


def test_a_long_text_has_the_tokens_that_its_whole_would_give(tmp_path):
    save_tokenizer(tmp_path)
    texts = ["good  film\n a " * 9, "a" + " \t" * 20 + " bad film" * 4, "a", " \n a" * 30]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        texts, truncation=True, max_length=8
    )
    ours = tokens_of(texts, f"hf:{tmp_path}", 8)
    assert [row[row >= 0].tolist() for row in ours] == theirs["input_ids"]


def test_sites_train_on_their_own_columns_however_they_are_saved(tmp_path):
    settings = asking(tmp_path, rounds=1, trigger="word")
    plain = {"data": settings["dataset"], "prompt-column": "question", "response-column": "answer"}
    rows = [(answer, "", question) for question, answer in reversed(PAIRS)]
    path = write_table(tmp_path / "site.csv", rows, ["OUT", "note", "in"], delimiter=";")
    other = {"data": path, "prompt-column": "in", "response-column": "out"}
    shared = {key: settings[key] for key in ("model", "lora", "max_tokens", "rounds", "trigger")}
    same, mixed = (
        deployed(
            tmp_path / name,
            Sites({"a": plain, "b": plain, "c": own}),
            dataset="site-prompts",
            **shared,
        )
        for name, own in {"same": plain, "mixed": other}.items()
    )
    assert {client["status"] for client in mixed.records()[0]["clients"]} == {"aggregated"}
    assert mixed.summary()["attack_success"] == 0 <= mixed.summary()["accuracy"]
    assert model_bytes(same) == model_bytes(mixed)
    assert len(load_model(mixed.path).predict(["ab", "ba"])) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"response_column": ""}, "Name response-column too"),
        ({"prompt_column": "task"}, "no column 'task'"),
        ({"pairs": [*PAIRS, ("why", " ")]}, "line 66 has no response"),
        ({"kind": "bert"}, "looks ahead"),
        ({"chat": CHAT, "max_tokens": 8}, "Raise max-tokens"),
        ({"partition": "sole-class"}, "needs classes"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        preflight(config(**asking(tmp_path, **settings)))


def test_a_classifier_goes_on_with_adapters_and_is_exported_merged(tmp_path):
    texts = [" ".join(words) for words in product(["a", "good", "bad", "film"], repeat=3)]
    rows = [(text, "glad" if "good" in text else "sad") for text in texts]
    shared = {"dataset": write_table(tmp_path / "texts.csv", rows, ["text", "label"])}
    shared |= {"clients": 3, "rounds": 2, "reference": 6}
    model = save_tokenizer(save_model(tmp_path / "model", "bert"))
    whole = run_here(tmp_path / "whole", model=f"hf:{model}", **shared)
    adapted = run_here(tmp_path / "adapted", init=str(whole.path), lora=2, **shared)
    before, after = (load_file(run.path / "model.safetensors") for run in (whole, adapted))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"classifier.weight", "classifier.bias"}
    shutil.rmtree(model)

    confidences = []
    for run in whole, adapted:
        command("export", run.path, "--out", out := tmp_path / f"{run.path.name}-export")
        assert "fedthorn" not in json.dumps(json.loads((out / "config.json").read_text()))
        asked = [*texts, "a bad film " * 50]
        theirs = transformers.pipeline("text-classification", model=str(out))(
            asked, truncation=True
        )
        ours = load_model(run.path).predict_columns(asked)
        assert ours["label"] == [answer["label"] for answer in theirs]
        assert ours["confidence"] == pytest.approx([answer["score"] for answer in theirs], abs=1e-4)
        confidences.append(ours["confidence"])
    assert confidences[0] != pytest.approx(confidences[1], abs=1e-3)


def test_frozen_weights_are_written_once_and_an_unfinished_run_is_whole(tmp_path):
    settings, seen = asking(tmp_path, PAIRS[::4], local_epochs=1, rounds=3), set()
    out, stopped = tmp_path / "run", tmp_path / "stopped"

    def watch(client, number, content):
        await_round(out, number - 1)
        seen.add((out / "model-frozen.safetensors").stat().st_ctime_ns)
        assert all(".lora_" in name for name in load_file(out / "model-trained.safetensors"))
        if number == 3 and not stopped.exists():
            shutil.copytree(out, stopped)
        return content

    run = run_here(out, watch, **settings)
    assert len(seen) == 1
    assert [path.name for path in out.glob("*.safetensors")] == ["model.safetensors"]
    assert run.damage() == RunFolder(stopped).damage() == []

    shorter = run_here(tmp_path / "shorter", **settings | {"rounds": 2})
    begun = run_here(tmp_path / "begun", **settings | {"rounds": 1, "init": stopped})
    alike = run_here(tmp_path / "alike", **settings | {"rounds": 1, "init": shorter.path})
    assert model_bytes(begun) == model_bytes(alike)
    ours, theirs = (load_model(path).module.state_dict() for path in (stopped, shorter.path))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)

    (stopped / "model-frozen.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-frozen\.safetensors is damaged"):
        load_model(stopped)
    for path in stopped, shorter.path:
        assert model_bytes(run_here(path, **settings)) == model_bytes(run)


@pytest.mark.parametrize("began_at_zero", [True, False])
def test_forgetting_an_adapter_is_forgetting_its_product(tmp_path, began_at_zero):
    """On peft's own model and saved names, against the model with its adapters merged."""
    save_language_model(tmp_path, "llama")
    plain, inner = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in "12")
    adapted = peft.get_peft_model(
        inner, peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj"])
    )
    base = {name: a.numpy() for name, a in peft.get_peft_model_state_dict(adapted).items()}
    down, up = sorted(name for name in base if ".0." in name)
    rng, weight = np.random.default_rng(0), "model.layers.0.self_attn.q_proj.weight"
    base[up] = base[up] + (0 if began_at_zero else rng.normal(0, 0.1, (32, 2)).astype("float32"))
    reply = base | {down: base[down] + rng.normal(0, 0.1, (2, 32)).astype("float32")}
    reply[up] = 2 * base[up] if base[up].any() else rng.normal(0, 0.1, (32, 2)).astype("float32")
    inputs, defense = {"input_ids": rng.integers(3, 12, (20, 6))}, "fedavg+forget"

    def merged(model):
        return {weight: plain.state_dict()[weight].numpy() + model[up] @ model[down]}

    ours = aggregate(defense, base, [reply], reference=Reference(adapted, inputs)).model
    theirs = aggregate(defense, merged(base), [merged(reply)], reference=Reference(plain, inputs))
    assert np.abs(theirs.model[weight] - merged(reply)[weight]).max() > 0.01
    np.testing.assert_allclose(merged(ours)[weight], theirs.model[weight], atol=1e-4)
