"""The `whiteout` command. It imports only what the chosen subcommand needs."""

import argparse
import dataclasses
import gc
import importlib.metadata
import os
import shlex
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add("--sheet", help="a workbook's sheet, by name or number")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--skip-rows", type=int, metavar="N", help="rows to pass over at the top")
    add("--encoding", help="of a text file, if not UTF-8")
    add("--missing", action="append", metavar="WORD", help="a word for a missing value")


def _add_learning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add(
        "--groups",
        metavar="COLUMN",
        help="rows that share a value, such as a subject, stay together",
    )
    add("--out", metavar="DIR", type=Path, help="for the results; the same command resumes from it")
    add("--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("columns (each option may be repeated)").add_argument
    columns: dict[str, Any] = {"action": "append", "metavar": "COLUMN"}
    add("--ignore", **columns, help="leave it out")
    add("--keep", **columns, help="learn from it although it looks like an identifier")
    add("--categorical", **columns, help="its values are categories, exactly as written")
    add = parser.add_argument_group("training").add_argument
    add("--task", choices=["classification", "regression"], help="inferred by default")
    add("--class-weight", choices=["balanced"], help="weigh each class equally")
    add("--mode", choices=["additive", "multiplicative"], help="of the noise on the inputs")
    for name, meaning in {
        "hidden": "hidden units",
        "epochs": "training epochs",
        "folds": "folds for choosing a setting",
        "variants": "settings at each strength of noise, up to 7",
        "seed": "decides the folds, the initial weights and the noise",
    }.items():
        add(f"--{name}", type=int, metavar="N", help=meaning)
    _add_reading(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("whiteout", description="Whiteout noise for small tables.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("whiteout_jax")
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, run: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(run=run)
        return sub

    tune = command("tune", "find whiteout's best setting for a table, and save a model", _learn)
    tune.add_argument("file", nargs="?", help="CSV, TSV, Excel or Parquet; by default, a sample")
    _add_learning(tune)
    compare = command("compare", "test whiteout against its rivals, and save the best", _learn)
    compare.add_argument("file", help="CSV, TSV, Excel or Parquet")
    compare.add_argument("--metric", help="what the verdict rests on; by default accuracy or rmse")
    compare.add_argument("--outer-folds", type=int, metavar="N", help="5 by default")
    compare.add_argument("--repeats", type=int, metavar="N", help="2 by default")
    _add_learning(compare)
    predict = command("predict", "write a saved model's predictions as CSV", _predict)
    predict.add_argument("dir", help="the --out of tune or compare")
    predict.add_argument("file", help="a table with the model's columns")
    predict.add_argument("--probabilities", action="store_true", help="add one for each class")
    _add_reading(predict)
    add = command("run", "run the experiment that a TOML file describes", _run).add_argument
    add("config", type=Path, help="such as configs/libras.toml")
    add("--scale", default="standard", help="quick, standard (the default) or paper")
    add("--data-dir", metavar="DIR", help="holds the data; by default the paper's are downloaded")
    add("--out", metavar="DIR", type=Path, help="for the results; the same command resumes from it")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key, in TOML")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _given(args: argparse.Namespace, names: Any) -> dict[str, Any]:
    """The options that were given, among some names or a dataclass's fields."""
    if dataclasses.is_dataclass(names):
        names = [field.name for field in dataclasses.fields(names)]
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _problem(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The problem, and how to read the files that its model is given."""
    from whiteout_jax.data.tables import Format, read_table
    from whiteout_jax.study.problem import Problem

    if args.file is None:
        from sklearn.datasets import load_breast_cancer

        print("No file given: using scikit-learn's Wisconsin breast cancer data.", file=sys.stderr)
        sample = load_breast_cancer(as_frame=True)
        frame = sample.data.assign(diagnosis=sample.target_names[sample.target])
    elif args.target is None:
        raise ValueError("Name the column to predict with --target COLUMN.")
    else:
        frame = read_table(args.file, Format(**_given(args, Format)), [args.target])
    columns = _given(args, ["groups", "ignore", "keep", "categorical", "task"])
    reading = {"header": args.header, "missing": args.missing or []}
    reading["usual_decimal"] = frame.attrs.get("decimal", ".")
    return Problem.from_table(frame, args.target or "diagnosis", **columns), reading


def _cache_compilations() -> None:
    import jax
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update(
            "jax_compilation_cache_dir", platformdirs.user_cache_dir("whiteout_jax") + "/xla"
        )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _learn(args: argparse.Namespace, argv: Sequence[str]) -> None:
    problem, reading = _problem(args)
    print(*problem.notes, sep="\n", file=sys.stderr)
    _cache_compilations()
    from whiteout_jax.data import storage
    from whiteout_jax.study.recipe import Recipe

    if args.command == "tune":
        from whiteout_jax.study.tune import tune as study

        recipe = Recipe(**_given(args, Recipe))
    else:
        from whiteout_jax.study.compare import RECIPE
        from whiteout_jax.study.compare import compare as study  # type: ignore[assignment]

        recipe = dataclasses.replace(RECIPE, **_given(args, Recipe))
    options = _given(args, ["metric", "outer_folds", "repeats"])
    data = storage.digest(problem.x, problem.y, problem.weight, problem.units)
    versions = storage.versions("jax", "flax")
    config = {"recipe": dataclasses.asdict(recipe), **options, "data": data, "versions": versions}
    name = f"{args.command}-{Path(args.file or 'sample').stem}-{storage.digest(repr(config))[:6]}"
    out = args.out or Path(f"whiteout-{name}")
    result: Any = study(
        problem, recipe, **options, directory=out / "sweeps", progress=not args.quiet
    )
    from whiteout_jax.report.page import write_report

    config = {"command": shlex.join(["whiteout", *argv]), **config}
    write_report(result, out, config=config, reading=reading)
    if args.command == "tune":
        print(result.leading().to_string(float_format="{:.3g}".format))
        print(
            "These are selection scores: they chose the winner, so they overstate future results."
        )
    else:
        print(result.methods.to_string(float_format="{:.3f}".format), result.verdict, sep="\n\n")
        print(f"The saved model is: {result.recommended}.")
    print(f"Wrote report.html, result.json and the model to {out}")


def _run(args: argparse.Namespace, argv: Sequence[str]) -> None:
    from whiteout_jax.study.experiment.config import load_config

    try:
        changes = tomllib.loads("\n".join(args.set))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"--set takes TOML, such as 'network.activation=\"tanh\"': {error}"
        ) from None
    load_config(args.config, args.scale, changes)  # Refuses a bad one before the slow imports.
    _cache_compilations()
    from whiteout_jax.report.page import write_report
    from whiteout_jax.study.experiment.runner import run_experiment

    out = args.out or Path(f"whiteout-run-{args.config.stem}-{args.scale}")
    result = run_experiment(
        args.config,
        scale=args.scale,
        changes=changes,
        data_dir=args.data_dir,
        directory=out / "sweeps",
        progress=not args.quiet,
    )
    write_report(result, out, config={"command": shlex.join(["whiteout", *argv])})
    print(f"Test {result.config.metric} in per cent: mean ± standard error (published figure)")
    print(result.overview().to_string(), *result.notes, sep="\n")
    print(f"Wrote report.html, result.json and table.csv to {out}")


def _predict(args: argparse.Namespace, argv: Sequence[str]) -> None:
    from whiteout_jax.data.spreadsheet import to_csv
    from whiteout_jax.data.tables import Format, read_table
    from whiteout_jax.study.model import load_model

    model = load_model(args.dir)
    form = Format(**{**model.reading, **_given(args, Format)})
    frame = read_table(args.file, form, list(model.features.columns))
    if empty := sorted(set(range(frame.index[0], frame.index[-1])) - set(frame.index)):
        print(f"Empty rows get no prediction: {str(empty[:20])[1:-1]}", file=sys.stderr)
    predictions = model.predict(frame, probabilities=args.probabilities)
    sys.stdout.write(to_csv(predictions))


def run() -> int:
    """The installed command."""
    gc.set_threshold(200_000)  # Importing and tracing make millions of objects, and little garbage.
    code = main()
    gc.freeze()  # Or the interpreter would walk through them all before it exits.
    return code


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(argv)
    try:
        args.run(args, argv)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        print(f"whiteout: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nwhiteout: interrupted. The same command carries on from here.", file=sys.stderr)
        return 130
    return 0
