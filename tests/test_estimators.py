import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from whiteout_jax.estimators import (
    WhiteoutClassifier,
    WhiteoutClassifierCV,
    WhiteoutRegressor,
    WhiteoutRegressorCV,
)

SMALL = {"hidden": 8, "epochs": 40}
SEARCH = {**SMALL, "folds": 2, "variants": 1}


@parametrize_with_checks(
    [
        WhiteoutClassifier(**SMALL),
        WhiteoutRegressor(**SMALL),
        WhiteoutClassifierCV(**SEARCH),
        WhiteoutRegressorCV(**SEARCH),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_under_cross_validation(blobs):
    pipeline = make_pipeline(PCA(), WhiteoutClassifier(**SMALL, hidden_lam=0.1))
    assert cross_val_score(pipeline, *blobs, cv=2).mean() > 0.65


def test_data_frames_with_text_gaps_identifiers_and_groups(rng):
    frame = pd.DataFrame({"subject": np.arange(60) // 3, "noise": rng.normal(size=60)})
    frame["colour"], frame.loc[5, "noise"] = rng.choice(["red", "blue"], 60), np.nan
    y = np.where(frame.colour == "red", "warm", "cold")
    with pytest.raises(ValueError, match="identifier"):
        WhiteoutClassifierCV(**SEARCH).fit(frame, y)
    model = WhiteoutClassifierCV(**SEARCH).fit(frame, y, groups=frame.subject)
    assert model.score(frame, y) == 1
    assert model.feature_importances_[0] == 0 and model.feature_importances_.argmax() == 2
    assert WhiteoutClassifier(**model.best_params_).gamma == model.result_.table.gamma.iloc[0]
