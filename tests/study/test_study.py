"""Tuning, comparing and saved models, from Python and from the command."""

import dataclasses
import functools
import io
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

import whiteout_jax as wj
from whiteout_jax import cli
from whiteout_jax.report import plots
from whiteout_jax.study import methods
from whiteout_jax.study.assessment import assess
from whiteout_jax.study.compare import RIVALS, outer_splits
from whiteout_jax.study.ensemble import Ensemble
from whiteout_jax.study.nested import Best, Candidate, Data, Fitted, Job, Partition, select
from whiteout_jax.study.preprocessing import Encoding
from whiteout_jax.study.rivals import Linear
from whiteout_jax.study.rounds import Rounds
from whiteout_jax.study.tune import model_of
from whiteout_jax.tuning.runner import Options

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
    assert page.count('src="data:image/png') == page.count("src=") == 6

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
    assert not (out / "earlier").exists()
    assert "other data" in command(capsys, *tune, "--ignore", "noise")[2]
    for damaged in (saved[:-100], saved[:-300] + bytes([saved[-300] ^ 1]) + saved[-299:]):
        (out / "model.safetensors").write_bytes(damaged)
        assert "damaged" in command(capsys, "predict", out, tmp_path / "new.csv")[2]


def test_compare_finds_a_planted_difference_and_saves_a_model(tmp_path, capsys):
    table().to_csv(tmp_path / "table.csv", index=False)  # An experiment's file has that name too.
    args = (
        "compare",
        tmp_path / "table.csv",
        "--target",
        "label",
        "--out",
        tmp_path,
        "--repeats",
        1,
    )
    assert command(capsys, *args, *OPTIONS)[0] == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert list(result["methods"]) == ["whiteout", *RIVALS]
    assert set(result["differences"]) == set(RIVALS) - {"whiteout without rounds"}
    assert result["methods"]["forest"]["accuracy"] > 0.75
    assert "other options (metric)" in command(capsys, *args, *OPTIONS, "--metric", "f1")[2]
    assert (
        result["methods"]["whiteout"]["accuracy"]
        > 0.9
        > 0.75
        > result["methods"]["linear"]["accuracy"]
    )
    assert re.search("does better than [^.]*linear", result["verdict"]) and result["winner"] is None
    page = (tmp_path / "report.html").read_text()
    assert page.index(result["verdict"][:20]) < page.index("Score surface")
    assert (
        wj.load_model(tmp_path).predict(table(seed=1)).prediction == table(seed=1).label
    ).mean() > 0.9


def test_the_manuals_commands_run(tmp_path, monkeypatch, capsys, data_dir):
    """They are shrunk to the sizes of the tests above, whose programs they then reuse."""
    root = Path(__file__).parents[2]
    pages = "".join((root / "docs" / name).read_text() for name in ("tables.md", "experiments.md"))
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(root / "configs")
    Path("study.toml").write_text(re.search(r"```toml\n(.*?)```", pages, re.DOTALL)[1])
    table().rename(columns={"label": "outcome"}).assign(subject=range(90)).to_csv("data.csv")
    table(seed=1).to_csv("new.csv")
    fewer_folds = ["--repeats", 1, "--outer-folds", 4, "--rounds", 1]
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


def test_no_test_row_reaches_a_model():
    problem = wj.Problem.from_table(table(), "label")
    train, test = np.arange(0, 90, 2), np.arange(1, 90, 2)
    x, y = problem.x.copy(), problem.y.copy()
    x[test], y[test] = 1e6, 0
    answers = []
    for one in (problem, dataclasses.replace(problem, x=x, y=y)):
        data = SMALL.data(one)
        trainer = Rounds(data, SMALL, methods.whiteout, len(train))
        rule = Ensemble(data, SMALL.candidates(*x.shape), SMALL.leaders)
        ((selection,),) = select(trainer, [rule], [SMALL.partition(one, train, test)])
        answers.append(model_of(selection, one).answers(problem.x))
    np.testing.assert_array_equal(*answers)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_saved_member_predicts_what_the_flax_model_did(task, rng):
    x = rng.normal(size=(90, 70)) * rng.uniform(1, 1e3, 70)
    y = (x[:, 0] > 0).astype(int) if task == "classification" else 1e6 + x[:, 0]
    x[rng.random(x.shape) < 0.05] = np.nan
    data = SMALL.data(wj.Problem.from_arrays(x, y, task=task))
    recipe = dataclasses.replace(SMALL, variants=5 if data.classes else 2)
    candidates = recipe.candidates(45, 70)[::4]
    job = Job(0, np.arange(0, 90, 2), np.arange(1, 90, 2), candidates, is_refit=True)
    (fits,) = Rounds(data, SMALL, methods.whiteout, 45)([job])
    for fit in fits.values():
        from_flax = fit.outputs
        ours = fit.member.outputs(data.x[job.validation])
        np.testing.assert_allclose(ours, from_flax, rtol=0, atol=1e-4 * np.ptp(from_flax))


def test_a_method_of_ones_own_follows_its_code(tmp_path):
    problem, loudness = wj.Problem.from_table(table(), "label"), [0.0]

    class Own(wj.GaussianNoise):
        def phi(self, w):
            return loudness[0] + 0 * w

    def accuracy():
        splits, recipe = outer_splits(problem, 2, 1, 0), dataclasses.replace(SMALL, rounds=1)
        return assess(problem, lambda _: Own(), splits, recipe, Options(tmp_path)).accuracy.mean()

    quiet, loudness[0] = accuracy(), 1e6
    assert quiet > 0.85 > 0.7 > accuracy()


def test_the_linear_rival_is_scikit_learns_on_a_wide_table(rng):
    x, rows = rng.uniform(size=(30, 50)), np.arange(30)
    problem = wj.Problem.from_arrays(x, x[:, :3].argmax(1), task="classification")
    rule = Best([[Candidate(decay=3.0)]])
    ((selection,),) = select(Linear(SMALL.data(problem)), [rule], [SMALL.whole(problem)])
    scaled = np.clip(StandardScaler().fit_transform(problem.x[rows]), -3, 3)
    peer = LogisticRegression(C=1 / 3, tol=1e-8).fit(scaled, problem.y)
    answers = model_of(selection, problem).answers(problem.x)
    np.testing.assert_allclose(answers, peer.predict_proba(scaled), atol=5e-3)


def test_ramps_follow_the_quantiles_and_a_gap_is_the_mean(rng):
    x = np.c_[rng.exponential(size=200), rng.random(200) < 0.03, np.ones(200), np.full(200, np.nan)]
    x[::10, 0] = np.nan
    encoding = Encoding.fit("ramps", x, np.arange(200), np.ones(200), for_quantity=False)
    np.testing.assert_allclose(encoding.low[0], np.nanquantile(x[:, 0], np.arange(8) / 8))
    pieces = encoding(x).reshape(200, 4, 8)
    assert not pieces[::10, 0].any() and not pieces[:, 2:].any()
    np.testing.assert_allclose(pieces.mean(0), 0, atol=1e-12)
    variances = [pieces[~np.isnan(x[:, j]), j].var(0).sum() for j in (0, 1)]
    np.testing.assert_allclose(variances, 1)


def test_the_ensemble_drops_what_is_clearly_worse_or_diverged(rng):
    y, rows = rng.normal(size=400), np.arange(400)
    miss = 0.1 * rng.normal(size=400)
    misses = {1.0: miss, 2.0: 3 * miss, 3.0: rng.permutation(miss), 4.0: np.nan}
    tried = {Candidate(decay=d): [Fitted({}, (2 * (y + m))[:, None])] for d, m in misses.items()}
    rule = Ensemble(Data(y[:, None], y, np.ones(400), 0), list(tried), leaders=8)
    picks = rule.choose(Partition(rows, rows[:0], [(rows, rows)]), tried)
    assert {candidate.decay: pick.share for candidate, pick in picks.items()} == {1: 0.5, 3: 0.5}
    assert picks[Candidate(decay=1.0)].temperature == pytest.approx(2, rel=0.03)


def test_regression_keeps_its_units_and_finds_its_column(rng):
    x = rng.normal(size=(90, 3))
    clean = wj.tune(wj.Problem.from_arrays(x, 1e6 + 100 * x[:, 0], task="regression"), SMALL)
    assert list(clean.features.index[clean.features.selected]) == ["x0"]
    np.testing.assert_allclose(clean.model.answers(np.array([[1.0, 0, 0]])), 1e6 + 100, atol=10)
    by_slopes = clean.model.importance(x)[clean.features.index]
    np.testing.assert_allclose(by_slopes, clean.features.importance, atol=0.01)
    assert plots.score_surface(clean).axes[0].images[0].get_array().shape[1] == SMALL.rounds


def test_no_result_is_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table().to_csv("t.csv", index=False)
    table().rename(columns={"label": "other"}).to_csv("u.csv", index=False)
    Path("study.toml").write_text((RELEASED / "config-1/study.toml").read_text())
    options = [*OPTIONS, "--rounds", 1]
    tune = ["tune", "t.csv", "--target", "label", *options]
    assert command(capsys, *tune)[0] == 0
    (out,) = Path().glob("whiteout-tune-*")
    shutil.rmtree(out / "sweeps")
    before = {path: path.read_bytes() for path in out.iterdir()}
    for args, cause in [
        ([*tune, "--mode", "multiplicative"], "options (mode)"),
        (["tune", "u.csv", "--target", "other", *options], "names of the target"),
        (["compare", *tune[1:]], "commands"),
        (["run", "study.toml"], "commands"),
    ]:
        code, _, errors = command(capsys, *args, "--out", out)
        assert code == 1 and f"holds results for other {cause}" in errors
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    old = shutil.copytree(RELEASED / "result-1", "old")
    assert "release 0.2.0" in command(capsys, *tune, "--out", old)[2]

    assert command(capsys, *tune, "--mode", "multiplicative")[0] == 0
    results = [json.loads(path.read_text()) for path in Path().glob("whiteout-tune-*/result.json")]
    assert {result["best"]["mode"] for result in results} == {"additive", "multiplicative"}


def test_a_released_result_still_guards_its_folder(tmp_path, monkeypatch, capsys):
    """0.3.0 wrote it, into the folder that is named here, for this same command."""
    monkeypatch.chdir(tmp_path)
    out = shutil.copytree(RELEASED / "result-2", Path("whiteout-tune-t-5977dc"))
    (out / "table.csv").rename("t.csv")
    released = (out / "result.json").read_text()
    old = json.loads(released)
    tune = shlex.split(old["config"]["command"])[1:]
    assert "other options (seed)" in command(capsys, *tune, "--seed", 1, "--out", out)[2]
    assert (out / "result.json").read_text() == released

    assert command(capsys, *tune)[0] == 0 and list(Path().glob("whiteout-*")) == [out]
    new = json.loads((out / "result.json").read_text())
    assert new["question"] == old["question"] and list(new) == list(old)
    for part in ("settings", "features", "kept"):
        assert [list(row) for row in new[part]] == [list(row) for row in old[part]]
    errors = [sorted(row["error"] for row in one["settings"]) for one in (new, old)]
    np.testing.assert_allclose(*errors, atol=0.02)
    # Another processor rounds otherwise, and the released result is then kept beside the new one.
    if new["settings"] != old["settings"]:
        assert (out / "earlier/1/result.json").read_text() == released


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run"])
def test_a_url_is_refused_before_any_work(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for args in [
        ("tune", "absent.csv", "--target", "y", "--out", url),
        ("compare", "absent.csv", "--target", "y", "--out", url),
        ("run", "absent.toml", "--out", url),
        ("run", "absent.toml", "--data-dir", url),
        ("predict", url, "absent.csv"),
    ]:
        code, _, errors = command(capsys, *args)
        assert code == 1 and f"{url} is not a local folder" in errors
    result = types.SimpleNamespace(summary=None)
    for folder in (url, Path(url)):
        for call in (
            functools.partial(wj.tune, None, directory=folder),
            functools.partial(wj.compare, None, directory=folder),
            functools.partial(wj.run_experiment, {}, directory=folder),
            functools.partial(wj.write_report, result, folder),
            functools.partial(wj.load_model(RELEASED / "model-2").save, folder),
        ):
            with pytest.raises(ValueError, match="is not a local folder"):
                call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_command_that_is_stuck_outside_python(number):
    code = (
        "import hashlib, whiteout_jax.cli as cli\n"
        "def main():\n"
        "    print(flush=True)\n"
        "    hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)\n"
        "cli.main = main\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "cli.run()"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        time.sleep(0.2)
        process.send_signal(number)
        try:
            assert process.wait(30) == 128 + number and b"interrupted" in process.stderr.read()
        finally:
            process.kill()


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


@pytest.mark.parametrize("method", ["whiteout", "dropout", "shakeout"])
def test_each_methods_noise_has_the_variance_that_it_is_asked_for(method):
    w = jax.random.normal(jax.random.key(0), (64, 400)) / 16
    noise = methods.METHODS[method](Candidate(wj.Whiteout()), methods.Levels(0.3, 0.3, 0.5)).noise[
        0
    ]
    assert float(noise.phi(w).sum() / (w * w).sum()) == pytest.approx(0.3, rel=0.05)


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


@pytest.mark.parametrize("name", ["model-1", "model-1-quantity", "model-2"])
def test_a_released_model_predicts_what_it_did(name):
    new = pd.read_csv(RELEASED / name / "expected.csv")
    model = wj.load_model(RELEASED / name)
    column = "probability_plain" if model.classes else "prediction"
    predicted = model.predict(new, probabilities=bool(model.classes))
    np.testing.assert_allclose(predicted[column], new[column], rtol=0, atol=1e-6)


def test_imports_stay_light():
    def loaded(statement):
        code = f"import sys, whiteout_jax as wj; {statement}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not {"pandas", "matplotlib", "sklearn"} & loaded("wj.Whiteout, wj.convert, wj.fit")
    assert "jax" not in loaded("import whiteout_jax.cli; wj.load_model, wj.read_table")
    assert not {"xarray", "pydantic", "sklearn"} & loaded("wj.tune, wj.write_report")
