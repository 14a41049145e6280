"""The trainers that are not networks: the linear model, and scikit-learn's estimators."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import threadpoolctl
from sklearn import base, ensemble, exceptions, linear_model, utils

from whiteout_jax.study.ensemble import HeldOut
from whiteout_jax.study.model import Member, to_answers
from whiteout_jax.study.nested import Candidate, Data, Fitted, Job
from whiteout_jax.study.own_methods import SklearnEstimator
from whiteout_jax.study.preprocessing import TargetScale
from whiteout_jax.study.threads import on_all_cores

_ABSENT_LOGIT = -30.0


def tree_models(classifies: bool, seed: int) -> dict[str, SklearnEstimator]:
    """What an analyst would try first.

    The booster's default leaves of 20 rows starve a small table. Its early stopping would split
    the rows with no regard to groups, and fails on a rare class.
    """
    task = "Classifier" if classifies else "Regressor"
    boosting = getattr(ensemble, f"HistGradientBoosting{task}")
    forest = getattr(ensemble, f"RandomForest{task}")
    return {
        "gradient boosting": boosting(min_samples_leaf=5, early_stopping=False, random_state=seed),
        "forest": forest(300, random_state=seed),
    }


@dataclasses.dataclass(frozen=True)
class Linear:
    """Ridge or logistic regression, with each candidate's `decay` as its L2 penalty.

    Attributes:
        loss: The method of `HeldOut` that gives the score called "loss".
    """

    data: Data
    encoding: str = "standard"
    loss: Callable[[HeldOut, np.ndarray], float] = HeldOut.error

    def __call__(self, jobs: Sequence[Job]) -> list[dict[Candidate, Fitted]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
            return on_all_cores(self._path, jobs)

    def _path(self, job: Job) -> dict[Candidate, Fitted]:
        """From the strongest penalty down, each fit starting from the last."""
        x, y = self.data.x[job.train], self.data.y[job.train]
        weight = self.data.weights(job.train)
        encoding, target = self.data.encoding(self.encoding, job.train), TargetScale.fit(y, weight)
        x, y = encoding(x), target.standardize(y)
        # An L2 solution lies in the span of the rows, so a wide table is solved in that basis.
        basis = np.linalg.qr(x.T)[0] if x.shape[1] > len(x) else np.eye(x.shape[1])
        logistic = linear_model.LogisticRegression(warm_start=True, max_iter=300)
        x = x @ basis
        held, fits = HeldOut(self.data, job.validation), {}
        for candidate in sorted(job.candidates, key=lambda one: -(one.decay or 0)):
            # Through the weights, as scikit-learn's versions name the penalty differently.
            scaled = weight / candidate.decay
            if self.data.classes:
                coef, bias = _logistic(logistic, x, y, scaled, self.data.classes)
            else:
                ridge = linear_model.Ridge().fit(x, y, scaled)
                coef, bias = ridge.coef_[None], np.array([ridge.intercept_])
            member = Member(encoding, [target.restore_layer(coef @ basis.T, bias)])
            outputs, scores = member.outputs(self.data.x[job.validation]), {}
            if len(outputs):
                answers = to_answers(outputs)
                scores = {**held.scores(answers), "loss": self.loss(held, answers)}
            fits[candidate] = Fitted(scores, outputs, member) if job.is_refit else Fitted(scores)
        return fits


def _logistic(
    model: linear_model.LogisticRegression,
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    classes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """A row of coefficients for every class, also where a fold lacks some."""
    present = np.unique(y)
    coef, bias = np.zeros((classes, x.shape[1])), np.full(classes, _ABSENT_LOGIT)
    bias[present] = 0
    if len(present) > 1:
        model.fit(x, y, weight)
        fitted = present[-len(model.coef_) :]  # Of two classes, only the second has a row.
        coef[fitted], bias[fitted] = model.coef_, model.intercept_
    return coef, bias


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A copy of a scikit-learn estimator, fitted as it is on the encoded rows. It tunes itself.

    Attributes:
        threaded: Whether copies may be fitted side by side. A user's own may not be safe to.
    """

    data: Data
    estimator: SklearnEstimator
    encoding: str = "standard"
    threaded: bool = False

    def __call__(self, jobs: Sequence[Job]) -> list[dict[Candidate, Fitted]]:
        def on_one_core(job: Job) -> dict[Candidate, Fitted]:
            with threadpoolctl.threadpool_limits(1, "openmp"):  # It holds for this thread alone.
                return self._fit(job)

        if self.threaded:
            return on_all_cores(on_one_core, jobs)
        return [self._fit(job) for job in jobs]

    def _fit(self, job: Job) -> dict[Candidate, Fitted]:
        data, options = self.data, {}
        y, weight = data.y[job.train], data.weights(job.train)
        encoding = data.encoding(self.encoding, job.train)
        if np.ptp(weight) and utils.validation.has_fit_parameter(self.estimator, "sample_weight"):
            options["sample_weight"] = weight
        x = encoding(data.x[job.validation])
        if data.classes and not np.ptp(y):  # A rare class can leave a single one to learn from.
            answers = np.eye(data.classes)[np.full(len(x), y[0])]
        else:
            model = base.clone(self.estimator).fit(encoding(data.x[job.train]), y, **options)
            answers = _answers(model, x, data.classes)
        outputs = np.log(np.maximum(answers, 1e-300)) if data.classes else answers[:, None]
        fitted = Fitted(HeldOut(data, job.validation).scores(answers), outputs)
        return dict.fromkeys(job.candidates, fitted)


def _answers(model: SklearnEstimator, x: np.ndarray, classes: int) -> np.ndarray:
    if not classes:
        return np.ravel(model.predict(x))
    if hasattr(model, "predict_proba"):
        seen = model.classes_  # type: ignore[attr-defined]  # A fold may lack a class.
        return model.predict_proba(x) @ np.eye(classes)[seen]
    return np.eye(classes)[model.predict(x)]
