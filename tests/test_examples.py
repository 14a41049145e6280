"""The scripts in examples/ run at a small size, and find what the manual says that they find."""

import json
import re
import runpy
from pathlib import Path

import pytest

import whiteout_jax as wj

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]


def figures(pattern, capsys):
    return [float(number) for number in re.findall(pattern, capsys.readouterr().out)]


def test_the_penalty_shapes_match_the_literal_algorithm(tmp_path, capsys):
    example("penalty_shapes")(tmp_path / "f.png", 20_000)
    assert figures(r"formula: ([\d.]+)", capsys)[0] < 0.1


def test_scaled_units_match_the_sampled_jitter(tmp_path, capsys):
    example("jitter")(tmp_path / "f.png", 100, 10)
    gap, floor = figures(r"(?:by|gives) ([\d.]+)", capsys)
    assert gap == pytest.approx(floor, rel=0.1)


def test_more_noise_leaves_less_sensitivity(tmp_path, capsys):
    example("sensitivity")(tmp_path / "f.png", (0.001, 3.0), 300)
    weak, strong = figures(r"sensitivity (\S+),", capsys)
    assert strong < weak / 2


def test_the_five_losses_meet_as_the_root_of_the_sample(tmp_path, capsys):
    example("five_losses")(tmp_path / "f.png", (1, 16), 40)
    assert figures(r"slope (\S+),", capsys)[:4] == pytest.approx([-0.5] * 4, abs=0.2)


def test_the_outlier_study_learns_and_reports_the_paired_gain(tmp_path, capsys):
    main = example("outliers")
    found = main.__globals__["measure"](20, 2, 200)
    accuracy, _ = found
    assert accuracy.min() > 25  # Chance is 20%.
    main.__globals__["measure"] = lambda *_: found
    main(tmp_path / "f.png", (20,))
    additive, multiplicative = accuracy.mean(1)
    assert figures(r"gains (\S+)", capsys)[0] == pytest.approx(multiplicative - additive, abs=0.051)


def test_noise_shakes_the_training_loss(data_dir, tmp_path, capsys):
    example("loss_traces")(data_dir, tmp_path / "f.png", 20, 1, {"one": wj.Whiteout(0.16, 0.16)})
    assert figures(r"fluctuation (\S+)", capsys)[0] > 0.001


def test_a_laplace_noise_joins_table_two(tmp_path):
    tiny = {"repetitions": 2, "training": {"epochs": 2}, "splits": {"test_rows": 25}}
    example("laplace")(
        "quick", tmp_path, tiny | {"only_settings": "50-10-5", "only_methods": "linear"}
    )
    gains = json.loads((tmp_path / "result.json").read_text())["gains"]
    assert [(gain["method"], gain["rival"]) for gain in gains] == [("Laplace", "linear")]


def test_the_example_scripts(data_dir, tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/mnist_500.py"))["main"](data_dir, 1, 2, 200)
    errors = re.findall(r"([\d.]+)% test error", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 50
    runpy.run_path(str(ROOT / "examples/filters.py"))["main"](data_dir, tmp_path / "f.png", 200, 1)
    assert (tmp_path / "f.png").stat().st_size > 10_000
