"""The options that say how to read a table, and the `predict` command."""

import argparse
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from whiteout_jax.cli.options import as_words, given, quoted

if TYPE_CHECKING:  # Only for the annotations: `--help` should not wait for pandas.
    import pandas as pd

    from whiteout_jax.study.model import TableModel
    from whiteout_jax.study.problem import Problem


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add("--sheet", help="a workbook's sheet, by name or number")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--skip-rows", type=int, metavar="N", help="rows to pass over at the top")
    add("--encoding", help="of a text file, if not UTF-8")
    add("--missing", action="append", metavar="WORD", help="a word for a missing value")
    add("--transpose", action="store_true", default=None, help="each row is a feature, like a gene")
    add("--day-first", action=argparse.BooleanOptionalAction, help="whether 01/02/24 is February")


def add_table_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="COLUMN", help="the column to predict")
    add(
        "--groups",
        metavar="COLUMN",
        help="rows that share a value, such as a subject, stay together",
    )
    add("--group-pattern", metavar="REGEX", help="the part of --groups that counts, as in '(.+)_'")
    add("--task", choices=["classification", "regression"], help="inferred by default")
    add = parser.add_argument_group("columns (each option may be repeated)").add_argument
    for option, meaning in {
        "--ignore": "leave it out",
        "--keep": "learn from it although it looks like an identifier or a leak",
        "--categorical": "its values are categories, exactly as written",
    }.items():
        add(option, action="append", metavar="COLUMN", help=meaning)
    _add_reading(parser)


def add_predict_options(predict: argparse.ArgumentParser) -> None:
    add = predict.add_argument
    add("dir", help="the --out of tune or compare")
    add("file", help="a table with the model's columns")
    add("--probabilities", action="store_true", help="add one for each class")
    add("--id", action="append", metavar="COLUMN", help="copy it into the output")
    add("--no-check", action="store_true", help="predict although a column is unlike training's")
    _add_reading(predict)


@contextlib.contextmanager
def _as_options(args: argparse.Namespace) -> Iterator[None]:
    """Restates a table's faults with this command's options, and a command that settles them."""
    from whiteout_jax.data.faults import TableError

    try:
        yield
    except TableError as error:
        message = error.explain(lambda option, value: quoted(as_words(option, value)))
        likeliest = [fault.remedies[0] for fault in error.faults if fault.remedies]
        if likeliest:
            additions = []
            for remedy in likeliest:
                for option, value in remedy.options.items():
                    additions.append(tuple(as_words(option, value)))
            argv = getattr(args, "argv", sys.argv[1:])
            command = ["whiteout", *argv, *itertools.chain(*dict.fromkeys(additions))]
            settles_all = len(likeliest) == len(error.faults)
            opening = "This" if settles_all else "Once the rest is mended, this"
            message += f"\n{opening} takes the first choice each time:\n  {quoted(command)}"
        raise ValueError(message) from None


def read_problem(args: argparse.Namespace) -> tuple["Problem", dict[str, object]]:
    """The problem, and how to read the files that its model is given."""
    import pyarrow

    from whiteout_jax.data.faults import respell
    from whiteout_jax.data.limits import MOST_ROWS
    from whiteout_jax.data.tables import Format, read_table
    from whiteout_jax.study.problem import Problem

    reading = given(args, Format)
    columns = given(args, ["groups", "group_pattern", "ignore", "keep", "categorical", "task"])
    with _as_options(args):
        if args.file is None:
            frame = _sample()
        elif args.target is None:
            raise ValueError("Name the column to predict with --target COLUMN.")
        else:
            frame = read_table(args.file, Format(**reading), [args.target], most_rows=MOST_ROWS)
        problem = Problem.from_table(frame, args.target or "diagnosis", **columns)
    mark = frame.attrs.get("decimal")
    if mark:
        reading |= {"decimal": mark, "usual_decimal": mark}
    del frame
    pyarrow.default_memory_pool().release_unused()  # Training can use what the text took.
    notes = [respell(note, "--{}".format) for note in problem.notes]
    return dataclasses.replace(problem, notes=notes), reading


def _sample() -> "pd.DataFrame":
    from sklearn.datasets import load_breast_cancer

    print("No file given: using scikit-learn's Wisconsin breast cancer data.", file=sys.stderr)
    sample = load_breast_cancer(as_frame=True)
    return sample.data.assign(diagnosis=sample.target_names[sample.target])


def _read_like_training(args: argparse.Namespace, model: "TableModel") -> "pd.DataFrame":
    """Reads the file plainly, and if that fails, with the options that training needed.

    The plain way comes first because a wrong encoding or decimal mark need not fail.
    """
    from whiteout_jax.data.faults import TableError
    from whiteout_jax.data.tables import Format, read_table

    trained, own = dict(model.reading), given(args, Format)
    names = list(model.features.columns)
    own["missing"] = [*trained.get("missing", ()), *own.get("missing", ())]
    always = {name: trained[name] for name in ("header", "usual_decimal") if name in trained}
    plain, full = Format(**always | own), Format(**trained | own)
    if plain != full:
        try:
            frame = read_table(args.file, plain, names)
            if {name.casefold() for name in names} & set(frame.columns.str.casefold()):
                return frame
        except ValueError as error:
            remedies = error.faults[0].remedies if isinstance(error, TableError) else ()
            if remedies and remedies[0].options.get("decimal", full.decimal) != full.decimal:
                raise  # The file looks unlike the training file, so its mark may differ too.
    return read_table(args.file, full, names)


def predict(args: argparse.Namespace) -> None:
    """The `predict` command."""
    from whiteout_jax.data import limits
    from whiteout_jax.data.cells import Table
    from whiteout_jax.data.drift import compare_with_training
    from whiteout_jax.data.faults import TableError, remedy
    from whiteout_jax.data.spreadsheet import to_csv
    from whiteout_jax.data.values import as_text
    from whiteout_jax.study.model import load_model

    model = load_model(args.dir)
    with _as_options(args):
        frame = _read_like_training(args, model)
        limits.require_size(len(frame), len(model.features.sources), limits.MOST_ROWS_READ)
        table = Table(frame)
        identifiers = [table.find(name) for name in args.id or ()]
        faults, notes = compare_with_training(model.features, table)
        if faults and not args.no_check:
            anyway = [remedy("to predict all the same", no_check=True)]
            raise TableError(*(fault._replace(remedies=anyway) for fault in faults))
    notes = [*frame.attrs.get("notes", ()), *notes]
    empty = sorted(set(range(frame.index[0], frame.index[-1])) - set(frame.index))
    if empty:
        notes.append(f"Empty rows get no prediction: {', '.join(map(str, empty[:20]))}")
    sys.stderr.writelines(f"{note}\n" for note in notes)
    predictions = model.predict(frame, probabilities=args.probabilities)
    for position in reversed(identifiers):
        cells = frame.iloc[:, position].map(as_text, na_action="ignore")
        predictions.insert(0, table.names[position], cells, allow_duplicates=True)
    sys.stdout.write(to_csv(predictions))
