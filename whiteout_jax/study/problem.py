"""A table, read as a problem to learn: features, a target, and rows that belong together."""

import dataclasses
from collections.abc import Hashable, Sequence, Set

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from whiteout_jax.data import folds, limits
from whiteout_jax.data.cells import Table
from whiteout_jax.data.columns import TypedColumns, type_columns
from whiteout_jax.data.faults import Fault, TableError, collecting, remedy
from whiteout_jax.data.features import Column, Features, repeated_names
from whiteout_jax.data.groups import GroupSearch, group_codes
from whiteout_jax.data.leaks import Outcome
from whiteout_jax.data.targets import Task, read_target, require_classes


@dataclasses.dataclass(frozen=True)
class Problem:
    """Data to learn from. Build one with `from_table` or `from_arrays`.

    Duplicate rows are merged into one of their total weight, so no split can part them, and the
    rows are put in an order of their own, so the order in the file changes nothing.

    Attributes:
        x: Rows x encoded columns, with NaN where a value is missing.
        y: Positions in `classes`, or quantities.
        weight: Each row's weight.
        units: Equal for rows that no split may part.
        classes: The labels, or None for regression.
        features: How the table's columns became `x`.
        notes: What was inferred or left out, in words.
        target: The name of the column to predict, if the data came from a table.

    Examples:
        >>> frame = pd.DataFrame({"dose": [0.5, 2.5, 1.5], "effect": ["no", "yes", "no"]})
        >>> problem = Problem.from_table(frame, "effect")
        >>> problem.x.shape, problem.classes, problem.y.tolist()
        ((3, 1), ['no', 'yes'], [0, 0, 1])
    """

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    units: np.ndarray
    classes: list[Hashable] | None
    features: Features
    notes: list[str]
    target: str = ""

    def split(self, rows: np.ndarray, count: int, seed: int) -> list[folds.Split]:
        """Cross-validation folds that keep each unit whole, stratified for classes.

        Args:
            rows: The numbers of the rows to split.
            count: How many folds to make. If there are fewer units, each has its own.
            seed: Decides the shuffle.

        Returns:
            For each fold, the numbers of its training rows and of its held-out rows.
        """
        units = self.units[rows]
        available = len(np.unique(units))
        if available < 2:
            raise ValueError(
                "Too few distinct rows or groups to cross-validate: a fold would have 1 sample."
            )
        labels = self.y[rows] if self.classes else None
        parts = folds.make_folds(units, labels, min(count, available), seed)
        return [(rows[train], rows[held]) for train, held in parts]

    @classmethod
    def from_arrays(
        cls,
        x: np.ndarray,
        y: ArrayLike,
        *,
        task: Task,
        groups: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        features: Features | None = None,
        notes: Sequence[str] = (),
    ) -> "Problem":
        """Takes a matrix of numbers as it is, with no search for identifiers or leaks.

        Args:
            x: Rows x columns, with NaN where a value is missing.
            y: Each row's label or quantity.
            task: Which of those `y` holds.
            groups: Labels that are equal for rows that belong together.
            sample_weight: How much each row counts.
            features: How a table's columns became `x`. By default they are x0, x1, and so on.
            notes: What to tell the user about the data.

        Returns:
            The problem. Its rows are merged and reordered, so `x` is distinct rows x columns.

        Examples:
            >>> Problem.from_arrays(np.eye(3), ["b", "a", "b"], task="classification").classes
            ['a', 'b']
        """
        x, target = np.asarray(x, float, order="C"), np.asarray(y)
        notes = list(notes)
        weight = np.ones(len(x)) if sample_weight is None else np.asarray(sample_weight, float)
        _require_usable(x, target, weight)
        if task == "classification":
            target, labels = pd.factorize(target, sort=True)
            classes = labels.tolist()
            require_classes(len(np.unique(target[weight > 0])))
        elif task == "regression":
            target, classes = target.astype(float), None
        else:
            raise ValueError(f"task must be 'classification' or 'regression', not {task!r}.")
        copy = folds.copies([x], [target])
        first = np.unique(copy, return_index=True)[1]  # Of each set of equal rows.
        total = np.bincount(copy, weight)
        rows = folds.row_order(x)
        rows = rows[np.isin(rows, first[total > 0])]
        rows = rows[np.argsort(target[rows], kind="stable")]
        if len(first) < len(x):
            notes.append(f"{len(x) - len(first)} duplicate rows were merged with their copies.")
        features = features or Features({f"x{i}": Column() for i in range(x.shape[1])})
        units = pd.factorize(folds.join_groups(copy, groups)[rows])[0]
        return cls(x[rows], target[rows], total[copy[rows]], units, classes, features, notes)

    @classmethod
    def from_table(
        cls,
        frame: pd.DataFrame,
        target: str,
        *,
        groups: str | None = None,
        group_pattern: str | None = None,
        ignore: Sequence[str] = (),
        keep: Sequence[str] = (),
        categorical: Sequence[str] = (),
        task: Task | None = None,
    ) -> "Problem":
        """Types the columns of a data frame, such as `read_table` gives.

        Args:
            frame: The table.
            target: The column to predict. Rows where it is missing are left out.
            groups: A column whose equal values mark rows that belong together, such as a subject.
            group_pattern: A regular expression for the part of `groups` that names the group.
                With "(.+)_", the rows 309_1 and 309_2 belong together.
            ignore: Columns to leave out.
            keep: Columns to learn from although they look like identifiers or leaks.
            categorical: Columns whose values are categories, exactly as they are written.
            task: By default, text and a few whole numbers are classes, and other numbers are not.

        Returns:
            The problem, whose `notes` say what was inferred or left out.

        Raises:
            ValueError: With all of the table's problems, and the arguments that settle them.

        Examples:
            >>> columns = {"cost": ["$5", "$1,200"], "paid": ["x", ""], "y": ["a", "b"]}
            >>> Problem.from_table(pd.DataFrame(columns), "y").x.tolist()
            [[5.0, 1.0], [1200.0, 0.0]]
        """
        _require_frame(frame)
        if group_pattern is not None and groups is None:
            raise ValueError("A pattern for groups needs the column of groups to look in.")
        table, faults = Table(frame), list[Fault]()
        named_groups = [] if groups is None else [groups]
        positions = _find(table, [target], named_groups, ignore, keep, categorical)
        (target_at,), groups_at, ignored, kept, as_written = positions
        if [target_at] == groups_at:
            raise ValueError("The target cannot also be the column of groups.")
        target, notes = table.names[target_at], list(frame.attrs.get("notes", ()))

        # A step that fails leaves its result as None, and the others go on to find more faults.
        y, inferred, members = None, task, None
        with collecting(faults):
            y, inferred = read_target(table, target_at, task, target_at in as_written)
        faults = [fault.without("ignore") for fault in faults]
        if y is not None and pd.isna(y).any():
            absent = pd.isna(y)
            notes.append(
                f"{absent.sum()} rows with no {target!r} were left out. If NA or the like is a "
                "class, name the target in `categorical`."
            )
            table, y = Table(frame[~absent]), y[~absent]
        group_column = groups_at[0] if groups_at else None
        if group_column is not None:
            with collecting(faults):
                members = group_codes(table.cells(group_column), group_pattern)
        left_out = {target_at, *ignored, *(set(groups_at) - set(kept))}
        typed = _type_inputs(table, left_out, kept, as_written, target)
        groups_are_read = members is not None or group_column is None
        if y is not None and typed.columns and groups_are_read:
            outcome = Outcome.of(y, is_quantity=inferred == "regression")
            search = GroupSearch(table, typed, outcome, group_column, kept + ignored)
            members = search.run(members, y)
        if y is None or inferred is None or faults or typed.faults:
            raise TableError(*faults, *typed.faults)

        what = f"{len(pd.unique(y))} classes" if inferred == "classification" else "a quantity"
        size = f"{len(y)} rows and {len(typed.columns)} features"
        how = "" if task else " (inferred; change it with `task`)"
        summary = f"{inferred.capitalize()}{how}: {target!r} is {what}, from {size}."
        features = Features(typed.columns)
        problem = cls.from_arrays(
            features.to_matrix(typed.values),
            y,
            task=task or inferred,
            groups=members,
            features=features,
            notes=[summary, *notes, *typed.notes],
        )
        return dataclasses.replace(problem, target=target)


def _require_frame(frame: pd.DataFrame) -> None:
    if frame.empty:
        raise ValueError(f"The table must have rows and columns, not the shape {frame.shape}.")
    limits.require_size(*frame.shape)


def _require_usable(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
    if x.ndim != 2 or not x.size:
        raise ValueError(f"x must have rows and columns, not the shape {x.shape}.")
    limits.require_size(*x.shape)
    if y.shape != (len(x),) or weight.shape != y.shape:
        raise ValueError(f"y and sample_weight need one value for each of the {len(x)} rows.")
    if not np.isfinite(weight).all() or weight.min() < 0 or not weight.any():
        raise ValueError("Each sample weight must be at least zero, and not all zero.")
    unusable = np.isinf(x).any(1) | pd.isna(y) | pd.Series(y).isin([np.inf, -np.inf])
    if unusable.any():
        raise ValueError(
            f"Row {unusable.argmax()} has an infinite value or no target. Mend or drop it."
        )


def _find(table: Table, *lists: Sequence[str]) -> list[list[int]]:
    """The positions of the columns in each list of names."""
    positions, absent = [], []
    for given in lists:
        names = [given] if isinstance(given, str) else [str(name) for name in given]
        absent += [name for name in names if not table.has(name)]
        positions.append([table.find(name) for name in names if table.has(name)])
    if absent:
        raise TableError(*(table.no_column([name]).faults[0] for name in absent))
    return positions


def _type_inputs(
    table: Table, left_out: Set[int], keep: list[int], categorical: list[int], target: str = ""
) -> TypedColumns:
    unused = {table.names[position] for position in left_out}
    twice = [name for name in table.repeated if name not in unused or name == target]
    skipped = unused | set(twice)
    inputs = [position for position, name in enumerate(table.names) if name not in skipped]
    typed = type_columns(table, inputs, set(keep), set(categorical))
    if twice:
        ignoring = [] if target in twice else [remedy("to leave them out", ignore=twice)]
        typed.faults.insert(0, repeated_names(twice)._replace(remedies=ignoring))
    if not typed.columns and not typed.faults:
        typed.faults.append(Fault(" ".join(["No column is left to learn from.", *typed.notes])))
    return typed


def table_features(
    frame: pd.DataFrame, groups: ArrayLike | None = None, keep: Sequence[str] = ()
) -> tuple[Features, list[str]]:
    """Types the columns of an estimator's data frame. Returns the features, and notes.

    An estimator reports no test score, so nothing here stops for groups or leaks.
    """
    _require_frame(frame)
    table = Table(frame)
    typed = _type_inputs(table, set(), _find(table, keep)[0], [])
    if typed.faults:
        causes = TableError(*typed.faults).explain(lambda option, value: None)
        raise ValueError(
            f"{causes}\nIn X, drop such a column, or give it the dtype that you mean: a number, "
            "a date or 'category'."
        )
    return Features(typed.columns), typed.notes
