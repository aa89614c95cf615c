import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn import InputError
from fedthorn.config.schema import Config
from fedthorn.data.readers.tables import files
from fedthorn.data.readers.tables.cells import Cells
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import prepare
from tests.support import config
from tests.tasks.tables.support import loaded, patients, saved

FRAME = patients(150).assign(cost=lambda rows: (rows.weight * rows.age).round(2))
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines(keepends=True)


def csv(frame=FRAME, **how):
    return frame.to_csv(index=False, **how)


def spelled(name, spell):
    return FRAME.assign(**{name: FRAME[name].map(spell)})


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return loaded(saved(tmp_path_factory.mktemp("clean") / "clean.csv", FRAME))


def assert_same(read, clean):
    assert read[0].classes == clean[0].classes
    np.testing.assert_array_equal(read[0].labels, clean[0].labels)
    np.testing.assert_array_equal(read[0].inputs, clean[0].inputs)


def test_each_column_is_taken_for_what_it_is(clean):
    source, columns = clean
    assert {key: column.kind for key, column in columns.items()} == {
        "admitted": "date",
        **dict.fromkeys(("age", "blood pressure", "cost", "lactate", "weight"), "number"),
        **dict.fromkeys(("hospital", "smoker", "ward"), "category"),
    }
    assert columns["lactate"].categories == ("",)
    assert columns["weight"].centre == pytest.approx(FRAME.weight.mean(), abs=2)
    assert columns["weight"].spread == pytest.approx(FRAME.weight.std(), rel=0.2)
    assert any("patient_id" in note for note in source.notes)


SAVED = {
    "decimal commas": csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "quoted commas": csv(decimal=","),
    "thousands": csv(spelled("cost", "${:,.2f}".format)),
    "points for thousands": csv(
        spelled("cost", lambda n: f"{n:,.2f} €".translate({44: 46, 46: 44})), sep=";", decimal=","
    ),
    "order and case": csv(FRAME.iloc[::-1, ::-1].rename(columns=str.upper), sep="\t"),
    "NA": csv(na_rep="NA"),
    "question marks": csv(na_rep=" ?"),
    "title": "Outcome, by patient\n\n" + CLEAN,
    "empty rows": HEADER + "\n" + ",,,,,,,,,,\n".join(LINES) + " \n",
    "joined files": "".join([HEADER, *LINES[:9], "\ufeff", HEADER.upper(), *LINES[9:]]),
    "unlabelled rows": CLEAN + "Total,,,,,,,,,,\n" + "x,East,,1,1,1,1,,,NA,1\n",
    "american dates": csv(date_format="%m/%d/%Y 12:30"),
    "named months": csv(date_format="%d %b %Y"),
    "leading zeros": csv(spelled("age", "{:04}".format)),
    "true and false": csv(FRAME.assign(smoker=FRAME.smoker == "yes")),
    "spaced words": csv(spelled("ward", lambda ward: f" {ward.upper().replace(' ', '  ')}")),
    "typography": CLEAN.replace("n's", "n\u2019s", 3).replace("East", "East\x00", 3),
    "index": FRAME.to_csv(),
    "a counter by any name": csv(FRAME.assign(n=range(1000, 1150))),
    "names": csv(FRAME.assign(who=[f"Ann {n}" for n in range(150)])),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_same_inputs(tmp_path, clean, how):
    (tmp_path / "a.csv").write_text(SAVED[how], encoding="utf-8")
    assert_same(loaded(tmp_path / "a.csv"), clean)


def test_each_label_keeps_its_commonest_spelling(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("home", "HOME", 1).replace("home", "Home"))
    source, _ = loaded(tmp_path / "a.csv")
    assert (source.classes[0], source.spellings) == ("home", ("Home", "readmitted", "transferred"))


def test_other_formats_give_the_same_inputs(tmp_path, clean):
    FRAME.astype({"ward": "category", "weight": "float32"}).to_parquet(tmp_path / "a.parquet")
    FRAME.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    with pandas.ExcelWriter(tmp_path / "a.xlsx") as book:
        pandas.DataFrame({"About": ["made up"]}).to_excel(book, sheet_name="Notes")
        FRAME.to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)
    for name in ("a.parquet", "a.jsonl", "a.xlsx"):
        assert_same(loaded(tmp_path / name), clean)


def test_a_workbook_with_two_tables_is_refused(tmp_path):
    with pandas.ExcelWriter(tmp_path / "a.xlsx") as book:
        for sheet in ("North", "East"):
            FRAME[:3].to_excel(book, sheet_name=sheet)
    with pytest.raises(InputError, match="sheets 'North' and 'East'"):
        loaded(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CLEAN.replace(",78.", ",about 78.", 1), {}, r"line \d+: the column 'weight' has 'about"),
        ("a;outcome\n" + "1,234;x\n2,500;y\n" * 9, {}, "line 2: .*decimals or thousands"),
        ("a;outcome\n" + "1.234;x\n2.500;y\n" * 9, {}, "line 2: .*decimals or thousands"),
        ("a,outcome\n" + "01/02/2024,x\n03/04/2024,y\n" * 9, {}, "day or the month first"),
        (csv(date_format="%d/%m/%y"), {}, "line 2: .*century"),
        (CLEAN + "1,East,3\n", {}, "line 152 has 3 field"),
        (CLEAN.replace("home", "home.", 1), {}, "the label 'home.', and other rows have 'home'"),
        (CLEAN.replace("home", "ho\u200bme", 1), {}, r"'home' and 'ho\\u200bme', which look alike"),
        (CLEAN.replace("age", "Weight", 1), {}, "two columns named"),
        (CLEAN, {"label_column": "result"}, "no column 'result', only: patient_id, hospital"),
        (CLEAN, {"label_column": "cost", "target": "class"}, "Is label-column right"),
        (CLEAN, {"drop_columns": "wieght"}, "Did you mean 'weight'"),
        (CLEAN, {"drop_columns": "outcome"}, "names the label"),
        (CLEAN, {"partition": "column(name=clinic)"}, "no column 'clinic'"),
        (CLEAN, {"partition": "column(name=hospital)", "clients": 3}, "makes 6 clients, not 3"),
        (CLEAN.replace("East", "", 1), {"partition": "column(name=hospital)"}, "has no client"),
        (csv(FRAME[["patient_id", "outcome"]]), {}, "no column to learn from.*text-column"),
        (CLEAN, {"partition": "column(name=hospital)", "attack": "mimic"}, "2 attackers.*has 1"),
        (CLEAN, {"model": "small-cnn"}, "which is tables"),
        (HEADER, {}, "no rows"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_unclear_is_named(tmp_path, content, settings, message):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        loaded(tmp_path / "a.csv", **settings)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("a,b\n1,2\n,\n\n3,4\n,\n\n", [2, 3, 5, 6]),
        ("a,b\r\r\n1,2\r\r\n3,4\r\r\n", [3, 5]),
        ('a\n1\n\n2\n""\n\n\n', [2, 3, 4, 5]),
    ],
)
def test_a_row_of_gaps_is_kept_for_prediction(tmp_path, content, lines):
    (tmp_path / "a.csv").write_bytes(content.encode())
    table = files.read_table(tmp_path / "a.csv", {}, expected=["a"], keep_blank=True)
    assert table.places.tolist() == lines


@pytest.mark.parametrize("limit", ["MAX_CELLS", "MAX_COLUMNS"])
@pytest.mark.parametrize("quoting", [0, 1])
def test_a_table_over_a_limit_is_refused(tmp_path, monkeypatch, limit, quoting):
    monkeypatch.setattr(files, limit, 10)
    with pytest.raises(InputError, match="limit"):
        loaded(saved(tmp_path / "a.csv", FRAME, quoting=quoting))


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=9),
    st.sampled_from(["", ",", " ", "'"]),
    st.booleans(),
)
def test_a_number_is_read_in_any_countrys_spelling(cents, thousands, swapped):
    texts = [f"{n / 100:,.2f}".replace(",", thousands) for n in cents]
    texts = [text.translate({44: 46, 46: 44}) for text in texts] if swapped else texts
    cells = Cells(files.table_of("", {"a": texts}), 0)
    assert cells.numbers[cells.of_row].tolist() == [n / 100 for n in cents]


@pytest.mark.parametrize(
    ("column", "other", "expected"),
    [
        (["1.234", "2.500"], ["a", "b"], [1.234, 2.5]),
        (["1.234", "2.500"], ["0,5", "1"], [1234, 2500]),
        ([1.234, 2.5], ["0,5", "1"], [1.234, 2.5]),
        ([1.234, "3,5"], ["0,5", "1"], [1.234, 3.5]),
        (["1,234", "2,500"], ["0.5", "1"], [1234, 2500]),
        (["12%", "(3)"], ["a", "b"], [0.12, -3]),
    ],
)
def test_a_doubtful_number_is_read_as_the_rest_of_the_table_is(column, other, expected):
    assert Cells(files.table_of("", {"a": column, "b": other}), 0).numbers.tolist() == expected


def test_codes_and_remarks_become_categories(tmp_path):
    frame = FRAME.assign(
        zip=["02134", "10001", "94110"] * 50,
        unit=["7", "007"] * 75,
        icd=range(150),
        crp=["<5"] * 10 + [f"{5 + n / 4}" for n in range(140)],
    )
    frame["icd"] = frame.icd % 10 * 11
    _, columns = loaded(
        saved(tmp_path / "a.csv", frame), category_columns="icd", drop_columns="age+cost"
    )
    assert [
        (columns[k].kind, len(columns[k].categories)) for k in ("zip", "unit", "icd", "crp")
    ] == [
        ("category", 3),
        ("category", 2),
        ("category", 10),
        ("number", 1),
    ]
    assert not {"age", "cost"} & columns.keys()


def test_a_label_with_one_row_is_trained_on_and_copies_stay_on_one_side(tmp_path):
    frame = pandas.concat([FRAME, FRAME, FRAME[:1].assign(outcome="lost", age=17)])
    data = prepare(config(dataset=str(saved(tmp_path / "a.csv", frame)), label_column="outcome"))
    train = data.everything.take(data.rows.train)
    assert data.classes.index("lost") in train.labels
    assert not {*map(bytes, train.inputs)} & {*map(bytes, data.test.inputs)}


def test_a_table_of_few_different_rows_is_tested_on_all_of_them(tmp_path):
    frame = FRAME[["smoker", "outcome"]].rename(columns={"outcome": "label"})
    data = prepare(config(dataset=str(saved(tmp_path / "a.csv", frame))))
    assert len(data.test) == pytest.approx(30, abs=2)
    assert len(np.unique(data.test.inputs)) == 2


@pytest.mark.parametrize(
    ("content", "settings", "kind"),
    [
        ("Reviews\nid;Label;stars; TEXT\n1;a;5;7\n", {}, "text"),
        ("body,label\n", {"text-column": "bdoy"}, "text"),
        ("body,label\n", {"model": "distilbert"}, "text"),
        ("age,label\n5,text\n", {}, "tables"),
        ("text,age,label\n", {"drop-columns": "Text"}, "tables"),
    ],
)
def test_a_table_with_a_text_column_is_text(tmp_path, content, settings, kind):
    (tmp_path / "a.csv").write_text(content)
    assert task_of(Config.checked({"dataset": str(tmp_path / "a.csv"), **settings})).name == kind
