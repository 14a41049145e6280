"""scikit-learn estimators, over the same code as `whiteout tune`.

They scale their inputs, and take missing values and data frames with text columns. After `fit`,
`feature_importances_` has each column's share of the model's response, and `support_` marks the
columns that were selected.
"""

import dataclasses
from collections.abc import Hashable
from typing import ClassVar, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from whiteout_jax.noise.base import Mode
from whiteout_jax.noise.whiteout import Whiteout
from whiteout_jax.study import support
from whiteout_jax.study.model import TableModel
from whiteout_jax.study.nested import Candidate
from whiteout_jax.study.preprocessing import ENCODINGS
from whiteout_jax.study.problem import Problem, Task, table_features
from whiteout_jax.study.recipe import HIDDEN_LAM, STRENGTHS, Recipe, variance
from whiteout_jax.study.tune import fit_whiteout, model_of, tune
from whiteout_jax.tuning.runner import Options

Table: TypeAlias = ArrayLike | pd.DataFrame  # Rows x columns.
ClassWeight: TypeAlias = Literal["balanced"] | dict[Hashable, float] | None

_NUMBERS = {"dtype": float, "ensure_all_finite": "allow-nan"}


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class _Whiteout(BaseEstimator):
    """What all four estimators share.

    Attributes:
        hidden: Units in the one hidden layer, or 0 for none.
        epochs: Of Adam with a cosine decay, as in `Recipe`.
        learning_rate: Adam's first rate.
        mode: Whiteout's mode on the inputs.
        rounds: How many times the network is trained, each time with the last one's relevance.
        keep: Columns to learn from although they look like identifiers.
        random_state: Decides the folds, the initial weights and the noise.
    """

    hidden: int = Recipe.hidden
    epochs: int = Recipe.epochs
    learning_rate: float = Recipe.learning_rate
    mode: Mode = Recipe.mode
    rounds: int = Recipe.rounds
    keep: tuple[str, ...] = ()
    random_state: int | np.random.RandomState | None = 0
    _task: ClassVar[Task]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _learn(self, problem: Problem, recipe: Recipe) -> tuple[TableModel, pd.DataFrame]:
        """The model, and the table of its features."""
        raise NotImplementedError

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fits the model.

        Args:
            X: Rows x columns. Values may be missing, and a data frame may have text and dates.
            y: A label or a quantity for each row.
            sample_weight: How much each row counts.
            groups: A label for each row. Rows that share one stay together in the inner folds.

        Returns:
            The estimator itself.
        """
        features, notes = None, list[str]()
        self._columns = None
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, y, skip_check_array=True)
            frame = X.rename(columns=str)
            features, notes = table_features(frame, groups, self.keep)
            self._columns = list(frame.columns)
            x = features.encode(frame)
            y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
            y = column_or_1d(y, warn=True)
        else:
            x, y = validate_data(self, X, y, y_numeric=self._task == "regression", **_NUMBERS)
        if self._task == "classification":
            check_classification_targets(y)
            self.classes_ = np.unique(np.asarray(y))
        class_weight = getattr(self, "class_weight", None)
        if isinstance(class_weight, dict):
            by_class = compute_sample_weight(class_weight, y)
            sample_weight = by_class if sample_weight is None else by_class * sample_weight
        problem = Problem.from_arrays(
            x,
            y,
            task=self._task,
            groups=groups,
            sample_weight=sample_weight,
            features=features,
            notes=notes,
        )
        self.model_, table = self._learn(problem, self._recipe())
        self.notes_ = problem.notes
        columns = self._columns or list(problem.features.columns)
        self.feature_importances_ = table.importance.reindex(columns, fill_value=0).to_numpy()
        self.support_ = table.selected.reindex(columns, fill_value=False).to_numpy()
        return self

    def _recipe(self) -> Recipe:
        names = {field.name for field in dataclasses.fields(Recipe)}
        given = {name: value for name, value in self.get_params().items() if name in names}
        if isinstance(given.get("class_weight"), dict):
            del given["class_weight"]  # `fit` has put it into the rows' weights.
        if isinstance(self.random_state, int):
            return Recipe(**given, seed=self.random_state)
        return Recipe(**given, seed=check_random_state(self.random_state).randint(2**30))

    def _answers(self, X: Table) -> np.ndarray:
        check_is_fitted(self)
        if self._columns is None:
            return self.model_.answers(validate_data(self, X, reset=False, **_NUMBERS))
        validate_data(self, X, reset=False, skip_check_array=True)
        frame = pd.DataFrame(X).set_axis(self._columns, axis=1)
        return self.model_.answers(self.model_.features.encode(frame))


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class _Fixed(_Whiteout):
    """Trains one setting. Its folds serve only to calibrate it and to select features.

    Attributes:
        sigma2: The size of whiteout's sparsity term.
        lam: The variance of the noise on an input.
        gamma: The sparsity term's exponent.
        hidden_lam: The noise on the hidden units.
        encoding: "ramps" or "standard".
        pilot: Whether the first relevance comes from nearest neighbours.
        linear: Whether to leave out the hidden layer.
    """

    sigma2: float = 0.0
    lam: float | None = None
    gamma: float = 1.0
    hidden_lam: float = HIDDEN_LAM
    encoding: str = "ramps"
    pilot: bool = True
    linear: bool = False
    _strength: ClassVar[float]

    def _learn(self, problem: Problem, recipe: Recipe) -> tuple[TableModel, pd.DataFrame]:
        if self.encoding not in ENCODINGS:
            raise ValueError(f"encoding must be one of {ENCODINGS}, not {self.encoding!r}.")
        lam = variance(self._strength, *problem.x.shape) if self.lam is None else self.lam
        noise = Whiteout(self.sigma2, lam, self.gamma, mode=self.mode)
        setting = Candidate(
            noise,
            hidden_lam=self.hidden_lam,
            encoding=self.encoding,
            pilot=self.pilot,
            rounds=self.rounds,
            linear=self.linear,
        )
        trainer, selection = fit_whiteout(problem, recipe, [setting], Options(progress=False))
        features = support.feature_table(selection, trainer.data, problem.features)
        return model_of(selection, problem), features


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class _Tuned(_Whiteout):
    """Runs the whole recipe.

    Attributes:
        folds: The cross-validation folds on which the settings are scored.
        variants: The kinds of network to try, as in `Recipe`.
    """

    folds: int = Recipe.folds
    variants: int = Recipe.variants

    def _learn(self, problem: Problem, recipe: Recipe) -> tuple[TableModel, pd.DataFrame]:
        self.result_ = tune(problem, recipe, progress=False)
        self.best_params_ = self.result_.best
        return self.result_.model, self.result_.features


class _Classifier(ClassifierMixin, _Whiteout):
    _task = "classification"

    def predict_proba(self, X: Table) -> np.ndarray:
        """From rows x columns to probabilities: rows x classes, in the order of `classes_`."""
        return self._answers(X)

    def predict(self, X: Table) -> np.ndarray:
        """From rows x columns to the likeliest label of each row."""
        best = self._answers(X).argmax(1)
        return self.classes_[best]


class _Regressor(RegressorMixin, _Whiteout):
    _task = "regression"

    def predict(self, X: Table) -> np.ndarray:
        """From rows x columns to a quantity for each row."""
        return self._answers(X)


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class WhiteoutClassifier(_Classifier, _Fixed):
    """A network with one setting of whiteout, such as `WhiteoutClassifierCV().best_params_`.

    Attributes:
        lam: The variance of the noise on a standardised input of average relevance. By default it
            follows from the size of the table.
        sigma2: The size of whiteout's sparsity term, σ²|w|^-γ, on the first layer.
        gamma: That term's exponent.
        mode: Whiteout's mode on the inputs.
        hidden_lam: The multiplicative noise on the hidden units.
        encoding: "ramps" or "standard".
        pilot: Whether nearest neighbours give the first guess at each column's relevance.
        rounds: How many times the network is trained, each time with the last one's relevance.
        linear: Whether to leave out the hidden layer.
        hidden: Units in the hidden layer.
        epochs: Of Adam with a cosine decay, as in `Recipe`.
        learning_rate: Adam's first rate.
        keep: Columns to learn from although they look like identifiers.
        class_weight: "balanced", or a weight for each label.
        random_state: Decides the folds, the initial weights and the noise.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> WhiteoutClassifier(hidden=8, epochs=40).fit(x, x[:, 2] > 0).support_.nonzero()
        (array([2]),)
    """

    rounds: int = 1
    class_weight: ClassWeight = None
    _strength = STRENGTHS[1]


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class WhiteoutRegressor(_Regressor, _Fixed):
    """Like `WhiteoutClassifier`, for a quantity. Ramps would be flat past the training range.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> model = WhiteoutRegressor(hidden=0, epochs=40).fit(x, 10 + 3 * x[:, 2])
        >>> model.predict([[0, 0, 1, 0, 0, 0]]).round()
        array([13.])
    """

    encoding: str = "standard"
    rounds: int = 2
    _strength = STRENGTHS[0]


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class WhiteoutClassifierCV(_Classifier, _Tuned):
    """Runs `tune`: scores the recipe's settings by cross-validation, and averages the best.

    Its other parameters are `hidden`, `epochs`, `learning_rate`, `mode`, `rounds`, `keep` and
    `random_state`, as in `WhiteoutClassifier`.

    Attributes:
        folds: The cross-validation folds on which the settings are scored.
        variants: The kinds of network to try, as in `Recipe`.
        class_weight: "balanced", or a weight for each label.
        best_params_: After `fit`, the best single setting, as `WhiteoutClassifier` takes it.
        result_: After `fit`, the whole result of `tune`, for `write_report` and the plots.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> model = WhiteoutClassifierCV(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
        >>> model.fit(x, np.where(x[:, 2] > 0, "up", "down")).predict([[0, 0, 1, 0, 0, 0]]).tolist()
        ['up']
    """

    class_weight: ClassWeight = None


@dataclasses.dataclass(repr=False, eq=False, kw_only=True)
class WhiteoutRegressorCV(_Regressor, _Tuned):
    """Like `WhiteoutClassifierCV`, for a quantity.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> model = WhiteoutRegressorCV(hidden=0, epochs=40, variants=2, rounds=1)
        >>> model.fit(x, 10 + 3 * x[:, 2]).support_.nonzero()
        (array([2]),)
    """
