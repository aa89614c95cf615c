import re
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from PIL import Image

from fedthorn import InputError
from fedthorn.cli.main import main
from fedthorn.config.schema import KEYS
from fedthorn.config.settings import read_arguments
from fedthorn.config.specs import Spec
from fedthorn.data.targets.classes import at_sites
from fedthorn.launch.plan import combinations, make_plan
from fedthorn.launch.resolve import resolve
from tests.support import ROOT, config, write_reviews

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def fedthorn(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedthorn", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run rouns=3", "Unknown key 'rouns'. Did you mean 'rounds'?"),
        ("run defense=fedlad", "Did you mean 'feddlad'?"),
        ("run defense=feddlad(pardn=3)", "Did you mean 'pardon'?"),
        ("run defense=feddlad(pardon=-1)", "pardon=-1"),
        ("run defense=feddlad(mu=nan)", "finite"),
        ("run defense=feddlad(outliers=drop)", "'flip', 'zero' or 'median'"),
        ("run defense=feddlad(pardon=3", "name(option=value"),
        ("run defense=__import__('os')", "option=value"),
        ("run defense=rlr(theta=21)", "reverse every coordinate"),
        ("run defense=nowhere:Mine", "No module named 'nowhere'"),
        ("run attack=fractions:Fraction", "subclass of fedthorn.Attack"),
        ("run attack=cba(start=31)", "would never happen"),
        ("run attack=cba(start=5,end=4)", "after its end"),
        ("run attack=alie clients=5", "needs 2 attackers"),
        ("run attack=cba target-class=10", "no target-class '10'. Its classes run from 0 to 9"),
        ("run attack=cba source-class=5", "both 5"),
        ("run attack=cba source-class=9 test-samples=1", "no example of source-class 9"),
        ("run dataset=mnits", "Did you mean 'mnist'?"),
        ("run dataset=missing.csv", "does not exist"),
        ("run model=distilbert", "cannot read digits"),
        ("run model=cnn-fashion", "does not work on images of shape (1, 8, 8)"),
        ("run partition=dirichlet(alpha=0)", "greater than 0"),
        ("run malicious-fraction=20", "less than or equal to 1"),
        ("run rounds=many", "rounds=many"),
        ("run rounds=1 rounds=2", "given twice"),
        ("run rounds = 3", "Settings are written key=value"),
        ("run clients=5000", "cannot share 1438"),
        ("run device=gpu", "auto, cpu, cuda"),
        ("run gate=defualt", "Did you mean 'default'?"),
        ("run on-alarm=exclud", "Did you mean 'exclude'?"),
        ("run --resume", "needs --out"),
        ("compare defense=median,fedlad", "Did you mean 'feddlad'?"),
        ("compare clients=10,5000", "cannot share"),
        ("compare defense=median,", "empty value"),
        ("report .", "neither a run"),
        ("detector train .", "not a collection"),
    ],
)
def test_a_bad_setting_gets_one_message_and_writes_nothing(fedthorn, tmp_path, arguments, message):
    status, output = fedthorn(*arguments.split())
    assert (status, output.count("\n")) == (2, 1), output
    assert message in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["run", "compare"])
@pytest.mark.parametrize("name", ["summary.json", "report.html"])
def test_out_never_overwrites(fedthorn, tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    assert fedthorn(command, "--out", ".")[0] == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_mistake_is_found_without_the_slow_imports():
    code = (
        "import sys, fedthorn.cli.main, fedthorn.cli.run, fedthorn.cli.compare;"
        "fedthorn.launch.resolve.resolve({'attack': 'cba', 'defense': 'snowball'});"
        "print({'torch', 'flwr', 'sklearn', 'datasets', 'matplotlib', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_list_shows_the_choices_with_their_options(fedthorn):
    status, output = fedthorn("list")
    assert status == 0
    assert all(word in output for word in ("fashion-mnist", "vgg9", "neurotoxin", "mu=0.6"))
    recommended, baselines = output.split("(recommended)")[1].split("(baselines")
    assert re.findall(r"^ (\S+)", recommended, re.MULTILINE) == ["thorn", "bulyan"]
    assert {"feddlad", "krum"} <= set(re.findall(r"^ (\S+)", baselines, re.MULTILINE)) - {"thorn"}


def test_files_and_arguments_as_people_type_them(tmp_path):
    path = tmp_path / "a=b.toml"
    path.write_text(
        '\ufeffLocal_Epochs = 3\r\n\r\ndefense = "Multi_Krum( F = 2 )"\r\nrounds = 9',
        encoding="utf-8",
    )
    from_file, typed = read_arguments([str(path), "ROUNDS=4", 'dataset="Digits"', "attack=CBA"])
    assert resolve(from_file | typed) == config(
        local_epochs=3, defense="multi-krum(f=2)", rounds=4, attack="cba"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rounds = true", "true or false"),
        ("[train]\nrounds = 1", "table"),
        ("attack = cba", "quotes"),
        ("seed = [1, 2]", "compare"),
        ("seed = [[1], [2]]", "nests lists"),
        ("seed = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("seed = " + "{a=" * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("a." * 400_000 + "a = 1", "nested too deeply"),
        ("[" + '"a" . ' * 100_000 + "a]", "nested too deeply"),
        ("seed = " + "9" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:12],
)
def test_bad_config_files(fedthorn, tmp_path, content, message):
    (tmp_path / "bad.toml").write_text(content)
    status, output = fedthorn("run", "bad.toml")
    assert status == 2
    assert message in output


values = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("ab1,() '=", min_size=1)
)


@given(st.dictionaries(st.sampled_from(["a", "b_c", "d"]), values))
def test_a_spec_reads_back_as_it_was_written(options):
    assert Spec.parse(str(Spec("name", options))) == Spec("name", options)


@given(st.text("fedlamu=(),.-1 :'"))
def test_any_text_is_a_defense_or_a_clear_error(text):
    try:
        assert Spec.parse(config(defense=text).defense).name
    except InputError as error:
        assert str(error).endswith(".")  # noqa: PT017


def test_a_resolved_config_resolves_to_itself():
    resolved = config(attack="spa", dataset="fashion-mnist", model="cnn")
    assert (resolved.attack, resolved.model, resolved.clients) == (
        "spa(start=30)",
        "cnn-fashion",
        50,
    )
    assert resolve(resolved.to_dict()) == resolved


def class_folders(root, names):
    for name in names.split():
        (root / name).mkdir()
        for grey in range(4):
            Image.new("L", (8, 8), grey).save(root / name / f"{name}-{grey}.png")
    return str(root)


@pytest.mark.parametrize(
    ("names", "typed", "position"),
    [
        *(("1 2 3 4 5", typed, 0) for typed in ("1", 1, "1.0", "0")),
        ("10 20 70", "70", 2),
        ("10 20 70", "1", 1),
        ("-1 0 1", -1, 0),
        ("A a b", "a", 1),
        ("cat dog fox", "DOG", 1),
        ("cat dog fox", "All", "all"),
        ("all none some", "all", 0),
    ],
)
def test_a_label_wins_over_a_position_until_it_is_resolved(tmp_path, names, typed, position):
    resolved = config(dataset=class_folders(tmp_path, names), source_class=typed)
    assert resolved.source_class == position
    assert resolve(resolved.to_dict()) == resolved


def test_a_label_waits_for_the_sites_to_name_theirs():
    run = config(dataset="site-images", attack="cba", source_class=1, target_class="5")
    assert resolve(run.to_dict()) == run
    for names, positions in (("12345", [0, 4]), ("abcdef", [1, 5])):
        assert [at_sites(run, names)[key] for key in ("source-class", "target-class")] == positions
    with pytest.raises(InputError, match="no target-class '5'"):
        at_sites(run, "abc")


def test_a_label_cannot_steer_the_terminal(tmp_path):
    with pytest.raises(InputError, match=r"0 \(\\x1b\[2j\)") as refusal:
        config(dataset=class_folders(tmp_path, "\x1b[2J ok"), source_class="\x1b[H")
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize("key", ["seed", "dataset", "gate", "model"])
def test_a_long_first_setting_is_a_setting(fedthorn, key):
    status, output = fedthorn("run", f"{key}={'x' * 300}")
    assert status == 2
    assert key in output
    assert "too long" not in output


def test_compare_splits_outside_parentheses_and_adds_the_control():
    typed = ["attack=cba,label-flip", "defense=feddlad(mu=1, pardon=2),median", "seed=0,1"]
    plan = make_plan(combinations(typed), with_controls=True)
    assert plan.keys == ("attack", "defense", "seed")
    assert len({run.name for run in plan.runs}) == 10
    controls = [(r.config.attack, r.config.seed) for r in plan.runs if r.config.defense == "fedavg"]
    assert controls == [("cba", 0), ("cba", 1)]


def test_a_runs_folder_does_not_depend_on_what_it_is_compared_with():
    few, more = (
        make_plan(combinations([f"defense={d}"]), with_controls=True)
        for d in ("median", "krum,median")
    )
    assert few.runs[0].name == more.runs[1].name


@pytest.mark.parametrize(
    "path",
    sorted(path for path in (ROOT / "examples").rglob("*.toml") if path.stem != "pyproject"),
    ids=lambda p: p.stem,
)
def test_every_example_config_is_valid(tmp_path, path, monkeypatch):
    write_reviews(tmp_path / "imdb.csv")
    monkeypatch.chdir(tmp_path)
    if (maker := path.with_name(f"make_{path.stem}.py")).exists():
        subprocess.run(
            [sys.executable, maker, tomllib.loads(path.read_text())["dataset"]], check=True
        )
    assert make_plan(combinations([str(path), f"data-dir={tmp_path}"]), with_controls=True).runs


def test_flower_is_told_of_every_key():
    assert set(PYPROJECT["tool"]["flwr"]["app"]["config"]) == {*KEYS, "out", "resume", "batch"}


def test_flower_installs_no_dependency_again():
    project = PYPROJECT["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    assert {Requirement(line).name for line in listed} == set(
        PYPROJECT["tool"]["uv"]["exclude-dependencies"]
    )


def test_every_key_is_documented():
    page = (ROOT / "docs/reference/configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []
