"""The `whiteout` command. It imports only what the chosen subcommand needs."""

import argparse
import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from whiteout_jax import __version__
from whiteout_jax.cli import interrupts, studies, tables


def _add_learning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", help="for the results; the same command resumes from it")
    add("--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("training").add_argument
    add("--class-weight", choices=["balanced"], help="weigh each class equally")
    add("--mode", choices=["additive", "multiplicative"], help="of the noise on the inputs")
    for name, meaning in {
        "hidden": "hidden units",
        "epochs": "training epochs",
        "folds": "folds for choosing a setting",
        "variants": "settings at each strength of noise, up to 7",
        "rounds": "adaptive rounds for each setting",
        "seed": "decides the folds, the initial weights and the noise",
    }.items():
        add(f"--{name}", type=int, metavar="N", help=meaning)
    tables.add_table_options(parser)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("whiteout", description="Whiteout noise for small tables.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, purpose: str, run: Callable[[argparse.Namespace], None]
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(run=run)
        return sub

    tune = command(
        "tune", "find whiteout's best setting for a table, and save a model", studies.tune
    )
    tune.add_argument("file", nargs="?", help="CSV, TSV, Excel or Parquet; by default, a sample")
    _add_learning(tune)
    compare = command(
        "compare", "test whiteout against its rivals, and save the best", studies.compare
    )
    compare.add_argument("file", help="CSV, TSV, Excel or Parquet")
    compare.add_argument("--metric", help="what the verdict rests on; by default accuracy or rmse")
    compare.add_argument("--outer-folds", type=int, metavar="N", help="5 by default")
    compare.add_argument("--repeats", type=int, metavar="N", help="2 by default")
    _add_learning(compare)
    predict = command("predict", "write a saved model's predictions as CSV", tables.predict)
    tables.add_predict_options(predict)
    add = command("run", "run the experiment that a TOML file describes", studies.run).add_argument
    add("config", type=Path, help="such as configs/libras.toml")
    add("--scale", default="standard", help="quick, standard (the default) or paper")
    add("--data-dir", metavar="DIR", help="holds the data; by default the paper's are downloaded")
    add("--out", metavar="DIR", help="for the results; the same command resumes from it")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key, in TOML")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def run() -> int:
    """The installed command."""
    gc.set_threshold(200_000)  # Importing and tracing make millions of objects, and little garbage.
    interrupts.exit_soon_after_a_signal()
    code = main()
    gc.freeze()  # Or the interpreter would walk through them all before it exits.
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command in this process, and returns its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    args = _parser().parse_args(argv)
    args.argv = list(argv)
    try:
        args.run(args)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        print(f"whiteout: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return interrupts.say_interrupted()
    return 0
