"""Runs every method of an experiment on the same rows, initial weights and random draws."""

import json
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import joblib
import numpy as np
import pandas as pd
import psutil

from whiteout_jax.data import storage
from whiteout_jax.study.experiment import fitting, partitions, sources
from whiteout_jax.study.experiment.config import load_config
from whiteout_jax.study.experiment.methods import from_config, from_noises
from whiteout_jax.study.experiment.result import ExperimentResult, Outcome
from whiteout_jax.study.experiment.schema import Experiment, Setting
from whiteout_jax.study.own_methods import (
    CheckedMethod,
    OwnMethod,
    SklearnEstimator,
    check_methods,
)
from whiteout_jax.tuning.runner import Options

Cell = tuple[str, str]  # A setting and a method.


class _Plan(NamedTuple):
    """How a cell is fitted: its `candidates` are a ladder, or for an estimator that itself."""

    kind: Literal["network", "linear", "estimator"]
    candidates: Any


def _plans(experiment: Experiment, own: Mapping[str, CheckedMethod]) -> dict[Cell, _Plan]:
    plans = {}
    for name, setting in experiment.chosen().items():
        for method, spec in setting.methods.items():
            if method in own:
                raise ValueError(f"The config already has a method {method!r}. Rename yours.")
            if experiment.only_methods is None or method in experiment.only_methods:
                ladder = from_config(method, spec)
                plans[name, method] = _Plan(
                    "linear" if spec.kind == "linear" else "network", ladder
                )
        for method, given in own.items():
            if isinstance(given, SklearnEstimator):
                plans[name, method] = _Plan("estimator", given)
            else:
                plans[name, method] = _Plan("network", from_noises(given))
    if not plans:
        raise ValueError("There is no method to run. Add one, as in [methods.NAME].")
    return plans


def _fit_family(
    setting: Setting, design: partitions.Design, plans: list[_Plan], options: Options
) -> list[Outcome]:
    candidates = [plan.candidates for plan in plans]
    if plans[0].kind == "network":
        return fitting.fit_networks(setting, design, candidates, options)
    if plans[0].kind == "linear":
        return fitting.fit_linear(setting, design, candidates)
    return [fitting.fit_estimator(setting, design, candidates[0])] * len(plans)


def _environment() -> dict[str, Any]:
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


def _pairings(
    experiment: Experiment, plans: dict[Cell, _Plan], own: Mapping[str, CheckedMethod]
) -> dict[str, list[str]]:
    specs = {name: m for s in experiment.settings.values() for name, m in s.methods.items()}
    names = list(dict.fromkeys(method for _, method in plans))
    whiteouts = [name for name in names if name in specs and specs[name].kind == "whiteout"]
    return {
        **{name: [other for other in names if other not in whiteouts] for name in whiteouts},
        **{name: [other for other in names if other != name] for name in own},
    }


def run_experiment(
    config: str | Path | Mapping[str, Any],
    *,
    scale: str = "standard",
    methods: Mapping[str, OwnMethod] | None = None,
    changes: Mapping[str, Any] | None = None,
    data_dir: str | Path | None = None,
    directory: str | Path | None = None,
    progress: bool | None = None,
) -> ExperimentResult:
    """Tunes each method within every training set, and scores it on rows that chose nothing.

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
        progress: Whether to report progress on standard error. By default, to a terminal.
    """
    for folder in (directory, data_dir):
        if folder is not None:
            storage.require_local(folder)
    experiment, own = load_config(config, scale, changes or {}), check_methods(methods)
    plans, settings = _plans(experiment, own), experiment.chosen()
    home = Path() if isinstance(config, Mapping) else Path(config).parent
    read = sources.reader(Path(data_dir) if data_dir else None, home)
    # All are made first, so that a setting without enough rows is refused before any training.
    protocols = {setting.protocol: setting for setting in settings.values()}
    designs = {name: partitions.design(one, read(one)) for name, one in protocols.items()}

    # The cells of a family are fitted together, so that a candidate that they share is fitted once.
    families: dict[tuple[str, str], list[Cell]] = {}
    for cell, plan in plans.items():
        family = cell[1] if plan.kind == "estimator" else f"every {plan.kind}"
        families.setdefault((settings[cell[0]].protocol, family), []).append(cell)
    outcomes: dict[Cell, Outcome] = {}
    for number, ((protocol, _), cells) in enumerate(families.items(), 1):
        if sys.stderr.isatty() if progress is None else progress:
            names = ", ".join(dict.fromkeys(method for _, method in cells))
            print(f"[{number}/{len(families)}] {cells[0][0]}: {names}", file=sys.stderr)
        design = designs[protocol]
        options = Options(directory and Path(directory) / "fits", progress=progress)
        together = [plans[cell] for cell in cells]
        fitted = _fit_family(protocols[protocol], design, together, options)
        outcomes.update(zip(cells, fitted, strict=True))

    by_setting = {name: designs[setting.protocol] for name, setting in settings.items()}
    outcomes = {cell: outcomes[cell] for cell in plans}
    return _result(
        experiment, by_setting, outcomes, _pairings(experiment, plans, own), scale, changes
    )


def _result(
    experiment: Experiment,
    designs: dict[str, partitions.Design],
    outcomes: dict[Cell, Outcome],
    pairings: dict[str, list[str]],
    scale: str,
    changes: Mapping[str, Any] | None,
) -> ExperimentResult:
    titles = {name: name + " (subset)" * d.source.subset for name, d in designs.items()}
    frames, notes = [], list(experiment.notes)
    notes += dict.fromkeys(note for design in designs.values() for note in design.source.notes)
    if changes:
        notes.append(f"Changed from the config: {json.dumps(dict(changes), ensure_ascii=False)}")
    for (setting, method), outcome in outcomes.items():
        accuracy = 100 * np.asarray(outcome.accuracy, float)
        repetitions = pd.Series(designs[setting].repetitions)
        place = {"repetition": repetitions, "fold": repetitions.groupby(repetitions).cumcount()}
        score = accuracy if experiment.metric == "accuracy" else 100 - accuracy
        names = {"setting": titles[setting], "method": method}
        frames.append(pd.DataFrame(names | place | {"score": score, "chosen": outcome.chosen}))
        if np.isnan(score).any():
            notes.append(f"{method} diverged in the setting {setting}. Lower the learning rate.")
    shown = experiment.histogram if experiment.histogram in designs else next(iter(designs))
    record = {"scale": scale, "seed": experiment.settings[shown].seed, "histogram": shown}
    return ExperimentResult(
        config=experiment,
        settings={title: experiment.settings[name] for name, title in titles.items()},
        scores=pd.concat(frames, ignore_index=True),
        rivals=pairings,
        overlaps={titles[name]: design.overlap for name, design in designs.items()},
        weights={m: w for (s, m), (_, _, w) in outcomes.items() if s == shown and w is not None},
        notes=notes,
        record=record | _environment(),
    )
