import json
import re
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import whiteout_jax as wj
from whiteout_jax import cli
from whiteout_jax.study.experiment import fitting, partitions, schema, sources
from whiteout_jax.study.experiment.config import load_config, merged
from whiteout_jax.study.experiment.methods import from_config
from whiteout_jax.study.nested import Candidate
from whiteout_jax.tuning.training import Training

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = {
    "data": {"source": "teacher", "sizes": [6, 3], "standardize": False},
    "network": {"hidden": []},
    "training": {"epochs": 30, "learning_rate": 0.1},
    "splits": {"train_rows": 32, "test_rows": 30},
    "search": {"folds": 2},
    "repetitions": 3,
}
LINEAR = {"linear": {"kind": "linear", "penalty": 1}}


def design_of(config, setting="all", folder=None):
    protocol = load_config(config, "standard", {}).settings[setting]
    return partitions.design(protocol, sources.reader(folder, Path())(protocol))


def test_the_runner_is_the_nested_search_written_out_and_resumes(tmp_path, monkeypatch):
    strengths, gammas = [0.01, 1.0, 30.0], [1.0, 0.2, 0.6]
    method = {
        "kind": "whiteout",
        "sigma2": strengths,
        "lam": "sigma2",
        "then": {"gamma": gammas[1:]},
    }
    config = SMALL | {"methods": {"whiteout": method}, "title": "<b>"}
    own = {"=own": wj.Whiteout(30.0, 30.0), "search": GridSearchCV(
        LogisticRegression(), {"C": [1.0]}, scoring="neg_log_loss", cv=2
    )}  # fmt: skip
    result = wj.run_experiment(config, methods=own, directory=tmp_path)

    (x, y, *_), parts, _ = design_of(config)
    every = wj.sweep(
        lambda noise, rngs: wj.MLP((6, 3), noise=noise, rngs=rngs),
        wj.grid(lambda s, g: wj.Whiteout(s, s, g), s=strengths, g=gammas), x, y,
        folds=[split for p in parts for split in (*p.inner, (p.train, p.test))],
        optimizer=optax.adam(0.1), epochs=30, key=0,
    ).metrics.isel(seed=0)  # fmt: skip
    scores = result.scores.pivot(index="repetition", columns="method", values="score")
    for number, part in enumerate(parts):
        inner = every.isel(fold=[3 * number, 3 * number + 1]).mean("fold")
        merit = (inner.accuracy - 1e-4 * inner.loss).values
        row = merit[:, 0].argmax()
        tested = 100 * every.accuracy.values[..., 3 * number + 2]
        linear = LogisticRegression().fit(x[part.train], y[part.train])
        expected = [tested[row, merit[row].argmax()], tested[2, 0]]
        expected.append(100 * linear.score(x[part.test], y[part.test]))
        np.testing.assert_allclose(scores.loc[number, ["whiteout", *own]], expected, atol=1e-3)
    gain = result.gains.query("method == 'whiteout'").sort_values("p").iloc[0]
    interval = stats.ttest_rel(scores.whiteout, scores[gain.rival]).confidence_interval(0.975)
    np.testing.assert_allclose([gain.low, gain.high], interval, atol=1e-6)

    monkeypatch.setattr(Training, "start", None)
    again = wj.run_experiment(config, methods=own, directory=tmp_path)
    pd.testing.assert_frame_equal(again.scores, result.scores)
    wj.write_report(result, tmp_path)
    assert "<b>" not in (tmp_path / "report.html").read_text()
    assert "'=own" in (tmp_path / "table.csv").read_text()


@pytest.mark.parametrize("name", ["simulated", "lsvt", "libras", "mnist", "cifar10"])
def test_each_config_runs_at_a_tiny_size(name, request, tmp_path, capsys):
    data = [] if name == "simulated" else ["--data-dir", str(request.getfixturevalue("data_dir"))]
    title, setting = next(iter(load_config(CONFIGS / f"{name}.toml", "quick", {}).chosen().items()))
    changes = ["repetitions=1", "training.epochs=1", f"only_settings='{title}'"]
    if setting.splits.train_rows:
        changes += ["splits.train_rows=100", "splits.test_rows=50"]
    # Each kind of noise is a program to compile, so the configs take them in turn.
    methods = {
        "simulated": ["additive whiteout, tuned gamma", "linear"],
        "lsvt": ["shakeout", "multiplicative whiteout"],
        "libras": ["none", "weight decay"],
        "mnist": ["additive whiteout"],
        "cifar10": ["dropout"],
    }[name]
    options = [
        part for change in [*changes, f"only_methods={methods}"] for part in ("--set", change)
    ]
    command = ["run", str(CONFIGS / f"{name}.toml"), "--scale", "quick", "--out", str(tmp_path)]
    assert cli.main([*command, *data, *options]) == 0
    table = pd.read_csv(tmp_path / "table.csv")
    assert list(table) == ["setting", "method", "mean", "sd", "paper_mean", "paper_sd"]
    assert list(table.method) == methods and table["mean"].between(0, 100).all()
    assert table.paper_mean[0] == setting.paper[methods[0]][0]
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["seed"] == 0 and "jax" in record["versions"] and record["hardware"]["cores"]
    assert ("(subset)" in table.setting[0]) == (
        name == "cifar10" and "subset" in capsys.readouterr().out
    )


@pytest.mark.parametrize(("rows", "steps"), [(300, 30), (225, 24)])
def test_a_cosine_schedule_ends_with_the_last_step_on_any_rows(rows, steps):
    training = schema.Training(
        epochs=3, batch_size=32, learning_rate=0.5, optimizer="sgd", momentum=0, schedule="cosine"
    )
    optimizer = fitting._optimizer(training, fitting._fit_setting(training, Candidate(), rows))
    state, rates = optimizer.init(np.zeros(1)), []
    for _ in range(steps + 1):
        update, state = optimizer.update(np.ones(1), state)
        rates.append(-update[0])
    expected = 0.25 * (1 + np.cos(np.pi * np.arange(steps + 1) / steps))
    np.testing.assert_allclose(rates, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_the_converged_runs_are_tuned_alike_and_on_no_test_image(name, data_dir):
    path = CONFIGS / f"{name}-converged.toml"
    (final,) = load_config(path, "standard", {}).chosen().values()
    tuning = list(load_config(path, "tuning", {}).chosen().values())
    for method in set(final.methods) - {"none"}:
        tried = [setting.methods[method] for setting in tuning]
        assert len(set(map(repr, tried))) == len(tuning)
        assert final.methods[method] in tried
    assert len({setting.protocol for setting in tuning}) == 1
    assert from_config("", final.methods["scale-free whiteout"])[0][0].noise.relative

    read = sources.reader(data_dir, Path())
    training_file = read(final).y[: -read(final).test_set_size]
    for setting in [*tuning, *load_config(path, "length", {}).chosen().values()]:
        np.testing.assert_array_equal(read(setting).y, training_file)
    for part in partitions.design(tuning[0], read(tuning[0])).partitions:
        assert len(part.test) == tuning[0].splits.test_rows
        assert not set(part.train) & set(part.test)


def test_the_linear_rival_is_chosen_by_the_configs_metric():
    penalties = [1e3, 1.0, 1e-3]
    config = SMALL | {"methods": {"linear": {"kind": "linear", "penalty": penalties}}}
    (x, y, *_), parts, _ = design_of(config)
    result = wj.run_experiment(merged(config, {"search": {"select": "loss"}}))
    for part, chosen in zip(parts, result.scores.chosen, strict=True):
        search = GridSearchCV(
            LogisticRegression(max_iter=300), {"C": [1 / p for p in penalties]},
            scoring="neg_log_loss", cv=part.inner, refit=False,
        ).fit(x, y)  # fmt: skip
        assert chosen == f"penalty={1 / search.best_params_['C']:g}"


def test_a_rerun_keeps_the_earlier_report_and_changed_keys_get_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        "data = {source = 'teacher', sizes = [6, 3]}\ntraining = {epochs = 1, learning_rate = 1}\n"
    )
    text += (
        "splits = {train_rows = 32, test_rows = 30}\nmethods.a = {kind = 'linear', penalty = 1}\n"
    )
    Path("s.toml").write_text(text)
    out = Path("whiteout-run-s-standard")
    assert cli.main(["run", "s.toml"]) == 0
    first = (out / "report.html").read_bytes()
    assert cli.main(["run", "s.toml", "--set", "seed=1"]) == 0
    assert (out / "report.html").read_bytes() == first and len(list(Path().glob("whiteout-*"))) == 2
    Path("s.toml").write_text(text + "methods.b = {kind = 'linear', penalty = 9}")
    assert cli.main(["run", "s.toml"]) == 0
    assert (out / "earlier/1/report.html").read_bytes() == first
    assert list(pd.read_csv(out / "table.csv").method) == ["a", "b"]


def test_the_lsvt_rates_follow_from_sigma():
    for title, setting in load_config(CONFIGS / "lsvt.toml", "paper", {}).settings.items():
        variance = float(re.search(r"[\d.]+", title)[0]) ** 2
        odds = [r / (1 - r) for m in ("dropout", "shakeout") for r in setting.methods[m].rate]
        given = [*odds, *setting.methods["additive whiteout"].sigma2]
        given += setting.methods["scale-free whiteout"].sigma2
        np.testing.assert_allclose(given, [2 * variance, variance, variance, variance], 1e-4)


def test_the_stricter_settings_part_no_subject_and_no_copy(data_dir):
    (_, _, subjects, *_), parts, _ = design_of(
        CONFIGS / "lsvt.toml", "sigma 0.4, by subject", data_dir
    )
    for a, b in (split for p in parts for split in (*p.inner, (p.train, p.test))):
        assert not set(subjects[a]) & set(subjects[b])
    for setting, shared in (("n=240", True), ("n=240, distinct", False)):
        (x, y, *_), (part, *_), _ = design_of(CONFIGS / "libras.toml", setting, data_dir)
        train, test = ({row.tobytes() for row in x[rows]} for rows in (part.train, part.test))
        assert bool(train & test) == shared and len(part.train) == 240
        assert not shared or set(np.bincount(y[part.train])) == {16}
        assert all(set(np.concatenate(split)) == set(part.train) for split in part.inner)


def test_a_table_of_natural_repeats_is_not_taken_for_copies(tmp_path, rng):
    x = rng.integers(2, size=(600, 4))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(y=x[:, 0] ^ (rng.random(600) < 0.1))
    frame.assign(ID=range(600)).to_csv(path := tmp_path / "t.csv", sep=";", index=False)
    table = {"data": {"source": "table", "file": str(path), "target": "Y"}, "splits": {"folds": 5}}
    result = wj.run_experiment(SMALL | table | {"methods": LINEAR, "repetitions": 1})
    assert result.table["mean"][0] == pytest.approx(100 * np.mean(frame.y == frame.a))
    assert "'ID' looks like an identifier" in result.notes[0] and "data.keep" in result.notes[0]


def test_a_released_config_still_opens():
    path = Path(__file__).parents[1] / "released/config-1/study.toml"
    setting = load_config(path, "standard", {}).settings["all"]
    assert setting.methods["whiteout"].sigma2 == [0.003, 0.03, 0.3] and setting.splits.folds == 5


def test_later_layers_win_and_within_one_a_settings_own_keys():
    config = SMALL | {"methods": LINEAR, "settings": {"a": {"seed": 1}, "b": {}}}
    config |= {"scales": {"quick": {"seed": 2, "repetitions": 9}}}
    for scale, changes, seeds in [
        ("standard", {}, [1, 0]),
        ("quick", {}, [2, 2]),
        ("quick", {"seed": 3, "settings": {"b": {"seed": 4}}}, [3, 4]),
    ]:
        assert [s.seed for s in load_config(config, scale, changes).settings.values()] == seeds


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"epocs": 3}}, "training: unknown key 'epocs'. Did you mean 'epochs'"),
        ({"repetition": 3}, "Did you mean 'repetitions'"),
        ({"scales": {"paper": {"splits": {"Train_Rows": 3}}}}, "Did you mean 'train_rows'"),
        ({"methods": {"m": {"kind": "dropuot"}}}, "Did you mean 'dropout'"),
        ({"methods": {"m": {"kind": "dropout", "sigma2": 1}}}, "Did you mean 'rate'"),
        ({"methods": {"m": {"kind": "dropout", "rate": 20}}}, r"methods.m: rate .* \[0, 1\)"),
        ({"methods": {"m": {"kind": "dropout", "rate": []}}}, "methods.m.rate: .* at least 1"),
        ({"paper": {"liner": [1.0, 1.0]}}, "Did you mean 'linear'"),
        ({"training": {"epochs": "3"}}, "training.epochs: .* integer"),
        ({"splits": {"folds": 3}}, "either folds, or train_rows"),
        ({"only_settings": ["al"]}, "Did you mean 'all'"),
        ({"format": 2}, "Upgrade"),
    ],
)
def test_a_mistake_in_a_config_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        wj.run_experiment(merged(SMALL | {"methods": LINEAR}, change))
