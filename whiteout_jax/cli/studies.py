"""The commands that train: `tune`, `compare` and `run`."""

import argparse
import dataclasses
import json
import shlex
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING

from whiteout_jax.cli.options import given
from whiteout_jax.cli.tables import read_problem

if TYPE_CHECKING:  # Only for the annotations: `--help` and a refusal should be quick.
    from whiteout_jax.report.page import Result
    from whiteout_jax.study.problem import Problem
    from whiteout_jax.study.questions import Question
    from whiteout_jax.study.recipe import Recipe

_COMPARE_OPTIONS = ("metric", "outer_folds", "repeats")
_MOST_NAMED_FEATURES = 10


def _cache_compilations() -> None:
    import platformdirs

    from whiteout_jax.cli import cache

    cache.keep_programs_in(platformdirs.user_cache_path("whiteout_jax") / "xla")


def _require_local(*folders: str | None) -> None:
    from whiteout_jax.data import storage

    for folder in folders:
        if folder is not None:
            storage.require_local(folder)


def _start(args: argparse.Namespace) -> tuple["Problem", dict[str, object]]:
    """Reads the table, and says how it was read."""
    _require_local(args.out)
    problem, reading = read_problem(args)
    print(*problem.notes, sep="\n", file=sys.stderr)
    _cache_compilations()
    return problem, reading


def _claim_folder(args: argparse.Namespace, question: "Question") -> Path:
    """The folder for the results. By default, each analysis has one of its own."""
    from whiteout_jax.data import storage
    from whiteout_jax.report.folder import require_free

    table, variant = Path(args.file or "sample").stem, storage.digest(repr(question))[:6]
    out = Path(args.out or f"whiteout-{args.command}-{table}-{variant}")
    require_free(out, question)
    return out


def _save(
    args: argparse.Namespace,
    result: "Result",
    out: Path,
    recipe: "Recipe",
    reading: dict[str, object],
) -> None:
    from whiteout_jax.data import storage
    from whiteout_jax.report.page import write_report

    config = {
        "command": shlex.join(["whiteout", *args.argv]),
        "recipe": dataclasses.asdict(recipe),
        **given(args, _COMPARE_OPTIONS),
        "data": result.question["data"],
        "versions": storage.versions("jax", "flax"),
    }
    write_report(result, out, config=config, reading=reading)


def tune(args: argparse.Namespace) -> None:
    """The `tune` command."""
    problem, reading = _start(args)
    from whiteout_jax.study import questions
    from whiteout_jax.study import tune as study
    from whiteout_jax.study.recipe import Recipe

    recipe = Recipe(**given(args, Recipe))
    out = _claim_folder(args, questions.about_table("tune", problem, recipe))
    result = study.tune(problem, recipe, directory=out / "sweeps", progress=not args.quiet)
    _save(args, result, out, recipe, reading)

    print(result.leading().to_string(float_format="{:.3g}".format))
    print("These are selection scores: the settings were ranked by them, so they are optimistic.")
    selected = list(result.features.index[result.features.selected])
    names = selected[:_MOST_NAMED_FEATURES]
    if len(names) < len(selected):
        names.append("...")
    print(f"Selected {len(selected)} of {len(result.features)} features. {', '.join(names)}")
    print(f"Wrote report.html, result.json and the model to {out}")


def compare(args: argparse.Namespace) -> None:
    """The `compare` command."""
    problem, reading = _start(args)
    from whiteout_jax.study import compare as study
    from whiteout_jax.study.recipe import Recipe

    recipe = dataclasses.replace(study.RECIPE, **given(args, Recipe))
    options = given(args, _COMPARE_OPTIONS)
    out = _claim_folder(args, study.question(problem, recipe, **options))
    result = study.compare(
        problem, recipe, **options, directory=out / "sweeps", progress=not args.quiet
    )
    _save(args, result, out, recipe, reading)

    print(result.methods.to_string(float_format="{:.3f}".format), result.verdict, sep="\n\n")
    print(f"The saved model is: {result.recommended}.")
    print(f"Wrote report.html, result.json and the model to {out}")


def run(args: argparse.Namespace) -> None:
    """The `run` command."""
    _require_local(args.out, args.data_dir)
    from whiteout_jax.data import storage
    from whiteout_jax.report.folder import require_free
    from whiteout_jax.study import questions
    from whiteout_jax.study.experiment.config import load_config

    try:
        changes = tomllib.loads("\n".join(args.set))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(
            f"--set takes TOML, such as 'network.activation=\"tanh\"': {error}"
        ) from None
    # A bad config or a folder that is taken is refused before the slow imports.
    config = load_config(args.config, args.scale, changes).model_dump(exclude_unset=True)
    variant = f"-{storage.digest(json.dumps(changes, sort_keys=True))[:6]}" if changes else ""
    out = Path(args.out or f"whiteout-run-{args.config.stem}-{args.scale}{variant}")
    require_free(out, questions.about_experiment(config))
    _cache_compilations()
    from whiteout_jax.report.page import write_report
    from whiteout_jax.study.experiment.runner import run_experiment

    result = run_experiment(
        args.config,
        scale=args.scale,
        changes=changes,
        data_dir=args.data_dir,
        directory=out / "sweeps",
        progress=not args.quiet,
    )
    write_report(result, out, config={"command": shlex.join(["whiteout", *args.argv])})
    print(f"Test {result.config.metric} in per cent: mean ± standard error (published figure)")
    print(result.overview().to_string(), *result.notes, sep="\n")
    print(f"Wrote report.html, result.json and table.csv to {out}")
