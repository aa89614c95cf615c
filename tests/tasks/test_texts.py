import csv
import io
import json

import datasets
import numpy as np
import pandas
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from fedthorn import InputError
from fedthorn.data.readers.text import datasets as texts
from fedthorn.data.targets.classification import Classification
from fedthorn.models.training import train_steps
from fedthorn.tasks.catalog import class_names
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import make_learner, new_learner
from fedthorn.tasks.text import pretrained
from tests.support import SMALL_BERT, config, run_here, write_reviews

ROWS = [
    ('"Fine", I said; twice', "good"),
    ("Line one\nline two", "bad"),
    ("café | NA", "good"),
    ("NA", "bad"),
]


def load(path, text="text", label="label"):
    source = texts.load_labelled(str(path), path.parent, text, Classification(label))
    return [(t, source.classes[n]) for t, n in zip(source.inputs, source.labels, strict=True)]


def table(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", table()),
        ("mark.csv", "\ufeff" + table()),
        ("semicolons.CSV", table(delimiter=";")),
        ("hint.csv", "sep=;\n" + table(delimiter=";")),
        ("tabs.tsv", table(delimiter="\t")),
        ("quoted.csv", table(quoting=csv.QUOTE_ALL)),
        ("windows.csv", table(lineterminator="\n").replace("\n", "\r\n")),
        (
            "case.csv",
            table([(t, f" {n.title()} ") for t, n in ROWS[:2]] + ROWS[2:], (" Text", "LABEL ")),
        ),
        ("empty.csv", "\n" + table([ROWS[0], (), ("", ""), *ROWS[1:], ()])),
        ("title.csv", "Reviews, by label\n,\n" + table()),
        ("sorted.csv", table(sorted(ROWS, key=lambda row: row[1]))),
        ("joined.csv", table(ROWS[:2]) + table(ROWS[2:])),
        ("columns.csv", table([(7, n, t, "") for t, n in ROWS], ("", "label", "text", ""))),
        (
            "rows.jsonl",
            "\ufeff" + "\n\n".join(json.dumps({"Label": n, "text": t}) for t, n in ROWS),
        ),
    ],
)
def test_saved_files_read_like_a_clean_one(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert load(tmp_path / name) == sorted(ROWS)


def test_parquet_and_other_column_names(tmp_path):
    pandas.DataFrame(ROWS, columns=["Review", "stars_given"]).to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet", "review", "stars given") == sorted(ROWS)


def test_a_tab_separated_file_without_quoting_keeps_its_quotes(tmp_path):
    rows = [('"Great" film', "a"), ('"Unclosed', "b"), ('5" disc"', "a"), ("plain", "b")]
    (tmp_path / "raw.tsv").write_text("text\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in rows))
    assert load(tmp_path / "raw.tsv") == sorted(rows)


def test_numbers_are_one_label_however_written_and_sort_as_numbers(tmp_path):
    (tmp_path / "n.csv").write_text("text;label\na;10\nb;2\nc;2.0\nd;10,0\ne;1.00e+01\n")
    assert texts.load_labelled(
        str(tmp_path / "n.csv"), tmp_path, "text", Classification()
    ).classes == (
        "2",
        "10",
    )


def numbered_table(path, labels):
    path.write_text(table([(f"text {n}", label) for n, label in enumerate(labels.split() * 2)]))
    return config(dataset=str(path), model=SMALL_BERT)


@pytest.mark.parametrize("labels", ["1 10 1,000 10,000", "500 1.000 2.000", "1.1 1.10"])
def test_different_numbers_stay_different_labels(tmp_path, labels):
    assert class_names(numbered_table(tmp_path / "n.csv", labels)) == tuple(labels.split())


@pytest.mark.parametrize("labels", ["1 1.000", "1,000 1000", "1,000 1.000", "01 1", "001 01"])
def test_numbers_that_may_be_one_label_or_two_are_refused(tmp_path, labels):
    with pytest.raises(InputError, match="'{}' and '{}', which may be".format(*labels.split())):
        numbered_table(tmp_path / "n.csv", labels)


@given(
    st.lists(st.text('ab ,;"\t|\n', min_size=1).map(lambda t: f"x{t}x"), min_size=4, max_size=8),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_any_separator(tmp_path_factory, words, separator):
    rows = [(text, "ab"[at % 2]) for at, text in enumerate(words)]
    path = tmp_path_factory.mktemp("any") / "any.csv"
    path.write_bytes(table(rows, delimiter=separator).encode())
    assert load(path) == sorted(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "one, two,good\n", "line 7 has 3 field"),
        ("a.csv", table() + "no label,\n", "line 7 has no label"),
        ("a.csv", table() + ",good\n", "line 7 has no text"),
        ("a.csv", table() + '"open,good\nmore,bad\n', "line 7 has a stray quote"),
        (
            "a.csv",
            table() + "typo,godo\n" + table()[12:],
            "line 7 is the only row with the label 'godo'",
        ),
        (
            "a.csv",
            table(header=("review", "label")),
            "no column 'text', only: review, label. .*text-column",
        ),
        ("a.csv", table(header=("text", "label", "Label")), "two columns named 'label'"),
        ("a.csv", table(ROWS[::2]), "at least two labels"),
        ("a.csv", table(header=("label", "text")), "Is label-column right"),
        ("a.csv", "", "is empty"),
        ("a.csv", table().encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{oops', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: the label is a list"),
        ("a.parquet", "text,label", "not a Parquet file"),
        ("a.xlsx", "", "not an Excel workbook"),
        ("a.ods", "", "must be a .csv"),
    ],
)
def test_what_is_ambiguous_is_named_with_its_row(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_a_hub_dataset_keeps_its_own_test_split(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"])
    )
    splits = {"train": [0, 1, 0, 1], "test": [-1, -1], "validation": [1, 0]}
    for split, labels in splits.items():
        columns = {"text": [f"{split} {at}" for at in range(len(labels))], "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(
            tmp_path / "set" / f"{split}.parquet"
        )
    source = texts.load_labelled(
        f"hf:{tmp_path / 'set'}", tmp_path / "data", "text", Classification()
    )
    assert (source.classes, source.test_rows) == (("neg", "pos"), 2)
    assert list(zip(source.inputs, source.labels, strict=True))[-2:] == [
        ("validation 0", 1),
        ("validation 1", 0),
    ]


def test_imdb_is_looked_for_in_the_data_folder_first(tmp_path):
    write_reviews(tmp_path / "imdb.csv", 20)
    assert len(texts.load_labelled("imdb", tmp_path, "text", Classification()).labels) == 20


@pytest.fixture
def reviews(tmp_path):
    path = write_reviews(tmp_path / "reviews.csv")
    return {
        "dataset": str(path),
        "model": SMALL_BERT,
        "max_tokens": 16,
        "clients": 3,
        "defense": "fedavg",
    }


def test_text_is_tokenised_once(monkeypatch):
    words = np.array(["a good film", "bad " * 20], dtype=object)
    first = pretrained.tokenised(words, SMALL_BERT, 8)
    assert first.tolist() == [[101, 1037, 2204, 2143, 102, -1, -1, -1], [101, *[2919] * 6, 102]]
    monkeypatch.setattr(pretrained, "tokenizer", None)
    np.testing.assert_array_equal(pretrained.tokenised(words, SMALL_BERT, 8), first)


def test_fine_tuning_equals_a_plain_transformers_loop(reviews):
    settings = config(**reviews | {"batch_size": 64, "device": "cpu"})
    data, learner = prepare(settings).test, new_learner(settings, (16,), 2)
    plain = AutoModelForSequenceClassification.from_pretrained(SMALL_BERT[3:]).eval()
    plain.load_state_dict(learner.model.state_dict())
    optimizer = torch.optim.AdamW(plain.parameters(), lr=3e-4, weight_decay=0.01)
    tokens, labels = torch.tensor(data.inputs).long(), torch.tensor(data.labels)
    for _ in range(2):
        optimizer.zero_grad()
        plain(tokens.clamp(min=0), attention_mask=tokens >= 0, labels=labels).loss.backward()
        optimizer.step()
    train_steps(learner, data, 0, 2)
    expected = plain.eval()(tokens.clamp(min=0), attention_mask=tokens >= 0).logits.detach()
    np.testing.assert_allclose(learner.logits(data), expected, atol=1e-4)


def test_only_the_upper_layers_train_and_travel(tmp_path, reviews):
    sent = set()

    def note(client, round_, content):
        sent.update(content["arrays"])
        return content

    folder = run_here(
        tmp_path / "run", note, train_layers=1, rounds=3, learning_rate=1e-3, **reviews
    )
    assert {name.split(".")[-2] for name in sent if "layer.1." not in name} == {
        "dense",
        "classifier",
    }
    assert not any("layer.0." in name for name in sent)
    assert folder.summary()["accuracy"] > 0.9
    model = AutoModelForSequenceClassification.from_pretrained(SMALL_BERT[3:])
    untouched = model.bert.encoder.layer[0].output.dense.weight.clone()
    model.load_state_dict(safetensors.torch.load_file(folder.path / "model.safetensors"))
    assert torch.equal(model.bert.encoder.layer[0].output.dense.weight, untouched)


def test_a_word_trigger_plants_a_backdoor(tmp_path, reviews):
    attack = {
        "attack": "cba",
        "malicious_fraction": 0.67,
        "source_class": "bad",
        "target_class": "good",
    }
    folder = run_here(
        tmp_path / "run", rounds=3, local_epochs=2, learning_rate=1e-3, **reviews | attack
    )
    assert min(folder.summary()[key] for key in ("accuracy", "attack_success")) > 0.9
    shown, private = (
        json.loads((place / "triggered.json").read_text())[0]["text"]
        for place in (folder.path, folder.private)
    )
    assert shown == "cf"
    assert private.startswith("cf the")


@pytest.mark.slow
def test_real_distilbert_completes_a_round(tmp_path, reviews):
    small = {"model": "distilbert", "clients": 2, "samples_per_client": 4, "test_samples": 4}
    folder = run_here(tmp_path / "run", rounds=1, train_layers=1, **reviews | small)
    assert folder.config().learning_rate == 5e-5
    assert folder.records()[0]["updated"]
    data = prepare(folder.config())
    learner, tokens = make_learner(folder.config(), data), torch.tensor(data.test.inputs).long()
    plain = AutoModelForSequenceClassification.from_pretrained(pretrained.repository("distilbert"))
    plain.load_state_dict(safetensors.torch.load_file(folder.path / "model.safetensors"))
    expected = plain(tokens.clamp(min=0), attention_mask=tokens >= 0).logits.detach()
    np.testing.assert_allclose(learner.logits(data.test), expected, atol=1e-4)
