"""The contenders on a table, each with its defaults: from a raw data frame to predictions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

# From the training rows, their target, the test rows and a number of threads, to numbers or to the
# probabilities of the sorted classes.
Contender = Callable[[pd.DataFrame, pd.Series, pd.DataFrame, int], np.ndarray]

_MOST_BOOSTED_CATEGORIES = 255


def run_ranvier(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, threads: int) -> np.ndarray:
    from ranvier import TabularClassifier, TabularRegressor

    return _fit_and_predict((TabularRegressor, TabularClassifier), X, y, X_test, n_jobs=threads)


def run_catboost(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, threads: int) -> np.ndarray:
    from catboost import CatBoostClassifier, CatBoostRegressor

    X, X_test, categories = _read_dates(X, X_test)
    X, X_test = (
        each.fillna(dict.fromkeys(categories, "")).astype(dict.fromkeys(categories, str))
        for each in (X, X_test)
    )
    settings = {
        "cat_features": categories,
        "thread_count": threads,
        "verbose": 0,
        "allow_writing_files": False,
    }
    return _fit_and_predict((CatBoostRegressor, CatBoostClassifier), X, y, X_test, **settings)


def run_lightgbm(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, threads: int) -> np.ndarray:
    from lightgbm import LGBMClassifier, LGBMRegressor

    X, X_test, categories = _read_dates(X, X_test)
    X, X_test = (each.astype(dict.fromkeys(categories, "category")) for each in (X, X_test))
    return _fit_and_predict((LGBMRegressor, LGBMClassifier), X, y, X_test, n_jobs=threads, verbose=-1)


def run_boosting(X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, threads: int) -> np.ndarray:
    """scikit-learn's, which refuses a category of more than 255 values, so the rarest are pooled."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    X, X_test, categories = _read_dates(X, X_test)
    for name in categories:
        kept = X[name].value_counts().index[:_MOST_BOOSTED_CATEGORIES]
        X[name], X_test[name] = (
            each[name].where(each[name].isin(kept)).astype("category") for each in (X, X_test)
        )
    kinds = HistGradientBoostingRegressor, HistGradientBoostingClassifier
    with threadpool_limits(threads):
        return _fit_and_predict(kinds, X, y, X_test, random_state=0)


def _fit_and_predict(
    kinds: tuple[type, type], X: pd.DataFrame, y: pd.Series, X_test: pd.DataFrame, **settings: object
) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(y):
        return np.asarray(kinds[0](**settings).fit(X, y).predict(X_test))
    return np.asarray(kinds[1](**settings).fit(X, pd.factorize(y, sort=True)[0]).predict_proba(X_test))


def _read_dates(X: pd.DataFrame, X_test: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Trees get a date as a number of seconds. The other columns of words are categories."""
    words = list(X.select_dtypes(exclude=["number", "bool"]))
    dates = [name for name in words if X[name].dropna()[:100].astype(str).str.match(r"\d{4}-\d\d-\d\d").all()]

    def convert(table: pd.DataFrame) -> pd.DataFrame:
        times = {name: pd.to_datetime(table[name], format="ISO8601", utc=True) for name in dates}
        start = pd.Timestamp(0, tz="UTC")
        return table.assign(**{name: (each - start).dt.total_seconds() for name, each in times.items()})

    return convert(X), convert(X_test), [name for name in words if name not in dates]


CONTENDERS: dict[str, Contender] = {
    "Ranvier": run_ranvier,
    "CatBoost": run_catboost,
    "LightGBM": run_lightgbm,
    "scikit-learn": run_boosting,
}
