"""Tuning, comparing and saved models, from Python and from the command."""

import dataclasses
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import whiteout_jax as wj
from whiteout_jax import cli
from whiteout_jax.report import plots
from whiteout_jax.study import recipe as recipes
from whiteout_jax.study.compare import assess, outer_splits
from whiteout_jax.study.linear import select_linear
from whiteout_jax.study.networks import select_blends

SMALL = wj.Recipe(hidden=16, epochs=60, folds=3, variants=2, refits=1)
OPTIONS = ["--hidden", "16", "--epochs", "60", "--folds", "3", "--variants", "2", "--quiet"]
RELEASED = Path(__file__).parents[1] / "released"


def table(rows=90, seed=0):
    """The label follows two columns of wildly different scales, and only their product."""
    rng = np.random.default_rng(seed)
    a, b = rng.choice([-1, 1], (2, rows)) + 0.25 * rng.normal(size=(2, rows))
    columns = {"<script>": a * 1e-9, "$b^$": 1e10 + b, "noise": rng.normal(size=rows), "same": 3.0}
    frame = pd.DataFrame({**columns, "colour": rng.choice(["red", "blue"], rows)})
    frame.loc[::9, "noise"] = np.nan
    return frame.assign(label=np.where(a * b > 0, "=1+1", "plain"))


def command(capsys, *args):
    code = cli.main(list(map(str, args)))
    return code, *capsys.readouterr()


def test_from_a_file_to_predictions(tmp_path, capsys):
    table().to_csv(tmp_path / "train.csv", index=False)
    out, new = tmp_path / "out", table(seed=1)
    tune = ("tune", tmp_path / "train.csv", "--target", "label", "--out", out, *OPTIONS)
    code, printed, notes = command(capsys, *tune)
    assert code == 0 and "selection scores" in printed and "(no noise)" in printed
    assert "Classification (inferred" in notes
    result, page = json.loads((out / "result.json").read_text()), (out / "report.html").read_text()
    assert result["selection_score"] > 0.9 and {"sigma2", "lam", "gamma"} < set(result["best"])
    assert {row["feature"] for row in result["features"][:2]} == {"<script>", "$b^$"}
    assert (
        "<script" not in page
        and "&lt;script&gt;" in page
        and "http" not in page.replace("base64", " ").split("<img")[0]
    )
    assert page.count('src="data:image/png') == page.count("src=") == 4

    new.loc[0, "colour"] = "green"
    new.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    code, printed, _ = command(capsys, "predict", out, tmp_path / "new.csv", "--probabilities")
    predicted = pd.read_csv(io.StringIO(printed))
    assert set(predicted.prediction) == {"'=1+1", "plain"}
    assert (predicted.prediction.str.lstrip("'") == new.label).mean() > 0.9
    in_python = wj.load_model(out).predict(new, probabilities=True)
    np.testing.assert_allclose(predicted.iloc[:, 1:], in_python.iloc[:, 1:], atol=1e-6)

    saved = (out / "model.safetensors").read_bytes()
    assert command(capsys, *tune)[0] == 0 and (out / "model.safetensors").read_bytes() == saved
    assert "other data" in command(capsys, *tune, "--ignore", "noise")[2]
    for damaged in (saved[:-100], saved[:-300] + bytes([saved[-300] ^ 1]) + saved[-299:]):
        (out / "model.safetensors").write_bytes(damaged)
        assert "damaged" in command(capsys, "predict", out, tmp_path / "new.csv")[2]


def test_compare_finds_a_planted_difference_and_saves_a_model(tmp_path, capsys):
    table().to_csv(tmp_path / "t.csv", index=False)
    args = ("compare", tmp_path / "t.csv", "--target", "label", "--out", tmp_path, "--repeats", 1)
    assert command(capsys, *args, *OPTIONS)[0] == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert list(result["methods"]) == [
        "whiteout",
        "dropout",
        "shakeout",
        "weight decay",
        "no regularisation",
        "linear",
    ]
    assert (
        result["methods"]["whiteout"]["accuracy"]
        > 0.9
        > 0.75
        > result["methods"]["linear"]["accuracy"]
    )
    assert "better than linear" in result["verdict"] and result["winner"] is None
    page = (tmp_path / "report.html").read_text()
    assert page.index(result["verdict"][:20]) < page.index("Score surface")
    assert (
        wj.load_model(tmp_path).predict(table(seed=1)).prediction == table(seed=1).label
    ).mean() > 0.9


def test_the_manuals_commands_run(tmp_path, monkeypatch, capsys, data_dir):
    """They are shrunk to the sizes of the tests above, whose programs they then reuse."""
    root = Path(__file__).parents[2]
    pages = "".join(p.read_text() for p in [root / "README.md", *sorted(root.glob("docs/*.md"))])
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(root / "configs")
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", pages, re.DOTALL)[1])
    table().rename(columns={"label": "outcome"}).assign(subject=range(90)).to_csv("data.csv")
    table(seed=1).to_csv("new.csv")
    fewer_folds = ["--repeats", 1, "--outer-folds", 3]
    published = ["--scale", "quick", "--set", "only_methods='linear'", "--set", "repetitions=1"]
    for line in dict.fromkeys(re.findall(r"^whiteout (\w+ [^>#\n]*)", pages, re.MULTILINE)):
        args = shlex.split(line.replace("DATA", str(data_dir)))
        less = {"tune": OPTIONS, "compare": [*OPTIONS, *fewer_folds]}.get(args[0], [])
        code, printed, errors = command(capsys, *args, *(published if "configs/" in line else less))
        assert code == 0 and printed and "nan" not in printed, errors


def test_a_label_of_the_subject_alone_is_chance_under_groups(rng):
    subject = np.arange(90) // 3
    x, y = rng.normal(size=(30, 6))[subject] + 0.05 * rng.normal(size=(90, 6)), subject % 2
    options = {
        "rivals": ["linear"],
        "methods": {"neighbour": KNeighborsClassifier(1)},
        "repeats": 1,
    }
    leaky, honest = (
        wj.compare(
            wj.Problem.from_arrays(x, y, task="classification", groups=groups), SMALL, **options
        )
        for groups in (None, subject)
    )
    assert leaky.methods.accuracy["neighbour"] > 0.9 and leaky.methods.accuracy["whiteout"] > 0.7
    assert "no method does reliably better than chance" in honest.verdict
    assert honest.methods.accuracy.max() < 0.7


def test_no_test_row_reaches_a_model_and_budgets_are_equal():
    problem, train = wj.Problem.from_table(table(), "label"), np.arange(0, 90, 2)
    x, y = problem.x.copy(), problem.y.copy()
    x[1::2], y[1::2] = 1e6, 0
    models = [
        select_blends(p, recipes.whiteout, [train], SMALL)[0].model
        for p in (problem, dataclasses.replace(problem, x=x, y=y))
    ]
    np.testing.assert_array_equal(*(model.answers(problem.x) for model in models))
    own = assess(problem, wj.Whiteout.ridge, outer_splits(problem, 2, 1, 0), SMALL)
    assert own.accuracy.min() > 0.8
    assert len(select_linear(problem, train, SMALL, 0).table) == len(recipes.CORE) * SMALL.variants


def test_the_linear_rival_is_scikit_learns_on_a_wide_table(rng):
    x = rng.uniform(size=(30, 50))
    problem = wj.Problem.from_arrays(x, x[:, :3].argmax(1), task="classification")
    selected = select_linear(problem, np.arange(30), SMALL, 0)
    scaled = selected.model.preparation.inputs(problem.x)
    peer = LogisticRegression(C=1 / selected.table.penalty.iloc[0], tol=1e-8).fit(scaled, problem.y)
    np.testing.assert_allclose(
        selected.model.answers(problem.x), peer.predict_proba(scaled), atol=5e-3
    )


def test_the_search_passes_an_edge_and_regression_keeps_its_units(rng):
    x = rng.normal(size=(90, 3))
    clean = wj.tune(wj.Problem.from_arrays(x, 1e6 + 100 * x[:, 0], task="regression"), SMALL)
    assert clean.table.strength[clean.table.strength > 0].min() < 0.01
    assert clean.table.strength.max() == 1 and clean.features.index[0] == "x0"
    np.testing.assert_allclose(clean.model.answers(np.array([[1.0, 0, 0]])), 1e6 + 100, atol=10)
    assert plots.score_surface(clean).axes[0].images[0].get_array().shape[0] == SMALL.variants


def test_class_weights_favour_the_rare_class(rng):
    y = (np.arange(90) < 12).astype(int)
    problem = wj.Problem.from_arrays(
        rng.normal(size=(90, 2)) + y[:, None], y, task="classification"
    )
    plain, weighted = (
        wj.tune(problem, dataclasses.replace(SMALL, class_weight=w))
        .model.answers(problem.x)[:, 1]
        .mean()
        for w in (None, "balanced")
    )
    assert plain < 0.25 < weighted


def test_the_strength_of_a_setting_is_its_variance_over_the_signals():
    w = jax.random.normal(jax.random.key(0), (400, 400)) / 20
    for method in ("whiteout", "shakeout"):
        for variant in range(7):
            noise = recipes.METHODS[method](0.3, variant, wj.Recipe(), 400).noise[0]
            assert float(noise.phi(w).sum() / (w * w).sum()) == pytest.approx(0.3, rel=0.04)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tune", "absent.csv", "--target", "y"], "There is no file absent.csv"),
        (["tune", "t.csv", "--target", "lable"], "no column 'lable'"),
        (["tune", "t.csv"], "--target"),
        (["tune", "t.csv", "--target", "label", "--out", "t.csv/out"], "t.csv"),
        (["compare", "t.csv", "--target", "label", "--metric", "rmse"], "metric must be"),
        (["predict", ".", "t.csv"], "holds no model"),
    ],
)
def test_a_mistake_gets_one_line(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table().to_csv("t.csv", index=False)
    code, printed, errors = command(capsys, *args)
    assert code == 1 and not printed
    assert (
        errors.splitlines()[-1].startswith("whiteout: error:")
        and message in errors.splitlines()[-1]
    )


def test_what_released_formats_stored_still_opens():
    new = pd.read_csv(RELEASED / "model-1" / "expected.csv")
    predicted = wj.load_model(RELEASED / "model-1").predict(new, probabilities=True)
    np.testing.assert_allclose(predicted.probability_plain, new.probability_plain, atol=1e-6)
    stored = wj.open_sweep(RELEASED / "sweep-1")
    assert stored.value.sel(scale=[1.0, 2.0], seed=0).values.tolist() == [3, 6]


def test_imports_stay_light():
    def loaded(statement):
        code = f"import sys, whiteout_jax as wj; {statement}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not {"pandas", "matplotlib", "sklearn"} & loaded("wj.Whiteout, wj.convert, wj.fit")
    assert "jax" not in loaded("import whiteout_jax.cli; wj.load_model, wj.read_table")
