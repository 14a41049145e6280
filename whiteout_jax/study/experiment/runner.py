"""Runs every method of an experiment on the same rows, initial weights and random draws."""

import json
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import joblib
import numpy as np
import pandas as pd
import psutil

from whiteout_jax.data import storage
from whiteout_jax.study.experiment import fitting, partitions, sources
from whiteout_jax.study.experiment.config import Table, load_config
from whiteout_jax.study.experiment.methods import SearchSpace, from_config, from_noises
from whiteout_jax.study.experiment.partitions import Design
from whiteout_jax.study.experiment.result import ExperimentResult, Outcome
from whiteout_jax.study.experiment.schema import Experiment, Setting
from whiteout_jax.study.own_methods import CheckedMethod, OwnMethod, SklearnEstimator, check_methods
from whiteout_jax.tuning.runner import Options


class _Cell(NamedTuple):
    """One method in one setting, which is one cell of the table of results.

    Attributes:
        model: What it trains: the config's network, a logistic regression, or `estimator`.
        space: The candidates that it is tuned over. An estimator has none.
    """

    setting: str
    method: str
    model: Literal["network", "linear", "estimator"]
    space: SearchSpace
    estimator: SklearnEstimator | None = None


def run_experiment(
    config: str | Path | Table,
    *,
    scale: str = "standard",
    methods: Mapping[str, OwnMethod] | None = None,
    changes: Table | None = None,
    data_dir: str | Path | None = None,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> ExperimentResult:
    """Runs the experiment that a config describes, as `whiteout run` does.

    Each method is tuned on inner folds of every training set, refitted on that whole set, and
    scored on test rows that took no part in the tuning.

    Args:
        config: A TOML file, or its contents as a mapping.
        scale: Which of its `[scales]` to apply.
        methods: Methods of your own, by name, as in `compare`. Each is a noise, which is applied
            as it is; a list or grid of noises to choose among; a function from a relative variance
            to a noise, which is tried at 0.01, 0.03, 0.1, 0.3, 1 and 3; or a scikit-learn
            classifier, which is fitted as it is.
        changes: Keys to apply last, such as `{"training": {"epochs": 500}}`.
        data_dir: Holds the data. By default the paper's data sets are downloaded, and a table is
            looked for beside the config.
        directory: Stores the networks' fits. A later call trains only those that are not there.
        progress: Whether to report progress on standard error. By default, only to a terminal.

    Returns:
        An `ExperimentResult`, with every test score, their means and the paired gains.

    Examples:
        >>> config = {
        ...     "data": {"source": "teacher", "sizes": [4, 2]},
        ...     "training": {"epochs": 100, "learning_rate": 0.01},
        ...     "splits": {"train_rows": 40, "test_rows": 100},
        ...     "methods": {"linear": {"kind": "linear", "penalty": [0.1, 1000]}},
        ... }
        >>> run_experiment(config).scores[["method", "repetition", "chosen"]]
           method  repetition       chosen
        0  linear           0  penalty=0.1
    """
    for folder in (directory, data_dir):
        if folder is not None:
            storage.require_local(folder)
    experiment = load_config(config, scale, changes or {})
    own_methods = check_methods(methods)
    cells = _cells(experiment, own_methods)

    config_folder = Path() if isinstance(config, Mapping) else Path(config).parent
    # All splits are drawn first, so that a setting with too few rows is refused before training.
    designs = _designs(experiment, Path(data_dir) if data_dir else None, config_folder)
    options = Options(Path(directory) / "fits" if directory else None, progress=progress)
    outcomes = _fit_cells(experiment, cells, designs, options)

    rivals = _rivals(experiment, cells, own_methods)
    return _result(experiment, designs, outcomes, rivals, scale, changes)


def _cells(experiment: Experiment, own_methods: Mapping[str, CheckedMethod]) -> list[_Cell]:
    cells = []
    for setting_name, setting in experiment.chosen().items():
        for name, method in setting.methods.items():
            if name in own_methods:
                raise ValueError(f"The config already has a method {name!r}. Rename yours.")
            if experiment.only_methods is not None and name not in experiment.only_methods:
                continue
            space = from_config(name, method)
            is_linear = method.kind == "linear"
            cells.append(_Cell(setting_name, name, "linear" if is_linear else "network", space))
        for name, own in own_methods.items():
            if isinstance(own, SklearnEstimator):
                cells.append(_Cell(setting_name, name, "estimator", [], own))
            else:
                cells.append(_Cell(setting_name, name, "network", from_noises(own)))
    if not cells:
        raise ValueError("There is no method to run. Add one, as in [methods.NAME].")
    return cells


def _designs(
    experiment: Experiment, data_dir: Path | None, config_folder: Path
) -> dict[str, Design]:
    """Each setting's rows and splits. Settings with one protocol share them."""
    read = sources.reader(data_dir, config_folder)
    by_protocol: dict[str, Design] = {}
    by_setting = {}
    for name, setting in experiment.chosen().items():
        if setting.protocol not in by_protocol:
            by_protocol[setting.protocol] = partitions.design(setting, read(setting))
        by_setting[name] = by_protocol[setting.protocol]
    return by_setting


def _fit_cells(
    experiment: Experiment, cells: list[_Cell], designs: dict[str, Design], options: Options
) -> dict[tuple[str, str], Outcome]:
    """Each cell's outcome, by its setting and method, in the order of `cells`."""
    # Cells with one protocol and one model go together, so a candidate they share is fitted once.
    groups: dict[tuple[str, str, str], list[_Cell]] = {}
    for cell in cells:
        protocol = experiment.settings[cell.setting].protocol
        estimator_name = cell.method if cell.model == "estimator" else ""
        groups.setdefault((protocol, cell.model, estimator_name), []).append(cell)

    shows_progress = sys.stderr.isatty() if options.progress is None else options.progress
    outcomes = {}
    for number, group in enumerate(groups.values(), 1):
        name = group[0].setting
        if shows_progress:
            methods = ", ".join(dict.fromkeys(cell.method for cell in group))
            print(f"[{number}/{len(groups)}] {name}: {methods}", file=sys.stderr)
        fitted = _fit_group(experiment.settings[name], designs[name], group, options)
        for cell, outcome in zip(group, fitted, strict=True):
            outcomes[cell.setting, cell.method] = outcome
    return {(cell.setting, cell.method): outcomes[cell.setting, cell.method] for cell in cells}


def _fit_group(
    setting: Setting, design: Design, group: list[_Cell], options: Options
) -> list[Outcome]:
    first = group[0]
    if first.estimator is not None:
        return [fitting.fit_estimator(setting, design, first.estimator)] * len(group)
    spaces = [cell.space for cell in group]
    if first.model == "linear":
        return fitting.fit_linear(setting, design, spaces)
    return fitting.fit_networks(setting, design, spaces, options)


def _rivals(
    experiment: Experiment, cells: list[_Cell], own_methods: Mapping[str, CheckedMethod]
) -> dict[str, list[str]]:
    """Whiteout is compared with all that is not whiteout, and a user's method with all."""
    configured = experiment.methods()
    names = list(dict.fromkeys(cell.method for cell in cells))
    whiteouts = [n for n in names if n in configured and configured[n].kind == "whiteout"]
    rivals = {}
    for name in whiteouts:
        rivals[name] = [other for other in names if other not in whiteouts]
    for name in own_methods:
        rivals[name] = [other for other in names if other != name]
    return rivals


def _result(
    experiment: Experiment,
    designs: dict[str, Design],
    outcomes: dict[tuple[str, str], Outcome],
    rivals: dict[str, list[str]],
    scale: str,
    changes: Table | None,
) -> ExperimentResult:
    titles = {}
    data_notes: list[str] = []
    for name, design in designs.items():
        titles[name] = f"{name} (subset)" if design.source.subset else name
        data_notes += design.source.notes
    notes = [*experiment.notes, *dict.fromkeys(data_notes)]
    if changes:
        notes.append(f"Changed from the config: {json.dumps(dict(changes), ensure_ascii=False)}")

    plotted = experiment.histogram if experiment.histogram in designs else next(iter(designs))
    frames, weights = [], {}
    for (setting, method), outcome in outcomes.items():
        frames.append(_scores(titles[setting], method, outcome, designs[setting]))
        if np.isnan(outcome.accuracy).any():
            notes.append(f"{method} diverged in the setting {setting}. Lower the learning rate.")
        if setting == plotted and outcome.weights is not None:
            weights[method] = outcome.weights
    scores = pd.concat(frames, ignore_index=True)
    if experiment.metric == "error":
        scores["score"] = 100 - scores["score"]

    record = {"scale": scale, "seed": experiment.settings[plotted].seed, "histogram": plotted}
    return ExperimentResult(
        config=experiment,
        settings={title: experiment.settings[name] for name, title in titles.items()},
        scores=scores,
        rivals=rivals,
        overlaps={title: designs[name].overlap for name, title in titles.items()},
        weights=weights,
        notes=notes,
        record={**record, **_environment()},
    )


def _scores(setting: str, method: str, outcome: Outcome, design: Design) -> pd.DataFrame:
    """A row for each of a cell's refits, with its accuracy in per cent."""
    repetitions = pd.Series(design.repetitions)
    return pd.DataFrame(
        {
            "setting": setting,
            "method": method,
            "repetition": repetitions,
            "fold": repetitions.groupby(repetitions).cumcount(),
            "score": 100 * np.asarray(outcome.accuracy, float),
            "chosen": outcome.chosen,
        }
    )


def _environment() -> dict[str, object]:
    packages = ("jax", "flax", "optax", "numpy", "scikit-learn")
    return {
        "versions": {"python": platform.python_version(), **storage.versions(*packages)},
        "hardware": {
            "system": platform.platform(),
            "devices": [device.device_kind for device in jax.devices()],
            "cores": joblib.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
        },
    }
