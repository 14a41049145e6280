"""Writes a result's folder: `result.json`, a self-contained `report.html`, and what else it has."""

import base64
import dataclasses
import io
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import jinja2
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg

from whiteout_jax.data import storage
from whiteout_jax.data.spreadsheet import to_csv
from whiteout_jax.report import folder, plots
from whiteout_jax.study.tune import TuneResult

if TYPE_CHECKING:  # They are slow to import, and the report of `tune` needs neither.
    from whiteout_jax.study.compare import Comparison
    from whiteout_jax.study.experiment.result import ExperimentResult

Result: TypeAlias = "TuneResult | Comparison | ExperimentResult"

_TABLE_COLUMNS = ["setting", "method", "mean", "sd", "paper_mean", "paper_sd"]


def _embedded(plot: str, result: Result) -> str:
    """One of `plots`, as the source of an image."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The tables show every name in full.
        figure = getattr(plots, plot)(result)
        figure.set_dpi(130)
        # `savefig` would draw it twice, the first time only for its layout.
        FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 3})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _table(frame: pd.DataFrame) -> str:
    frame = frame.reset_index()
    return frame.to_html(float_format="{:.3g}".format, border=0, index=False, na_rep="–")


def _strict(value: object) -> object:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_report(
    result: Result,
    directory: str | Path,
    *,
    config: Mapping[str, object] | None = None,
    reading: Mapping[str, object] | None = None,
) -> None:
    """Saves a result of `tune`, `compare` or `run_experiment`.

    Args:
        result: The result.
        directory: Gets `result.json`, `report.html`, and `model.safetensors` or `table.csv`. It is
            refused if it holds a result for other data or options. Another result for the same
            ones, such as an experiment's with fewer methods, moves to `earlier/1` in it.
        config: Is recorded as it is. The page shows its "command" as the way to run it again.
        reading: Defaults for reading the files that the model is given, by the names in `Format`.

    Examples:
        >>> import tempfile, numpy as np, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(90, 6))
        >>> problem = wj.Problem.from_arrays(x, x[:, 2] > 0, task="classification")
        >>> quick = wj.Recipe(hidden=0, epochs=40, folds=2, variants=1, rounds=1)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     wj.write_report(wj.tune(problem, quick), out)
        ...     sorted(path.name for path in Path(out).iterdir())
        ['model.safetensors', 'report.html', 'result.json']
    """
    if not hasattr(result, "summary"):
        raise TypeError(
            f"write_report takes a result of tune, compare or run_experiment, not {result!r:.40}. "
            "For a sweep, use whiteout_jax.report.plots."
        )
    storage.require_local(directory)
    directory = Path(directory)
    folder.require_free(directory, result.question)
    tuning = result.tuning if hasattr(result, "tuning") else result  # A comparison has one.
    has_model = isinstance(tuning, TuneResult)
    summary = {
        "format": folder.RESULT_FORMAT,
        **result.summary(),
        "notes": tuning.notes,
        "question": result.question,
        "config": None if config is None else dict(config),
    }
    text = json.dumps(_strict(summary), indent=1)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("tuning.html" if has_model else "experiment.html").render(
        result=result, tuning=tuning, summary=summary, plot=_embedded, table=_table, json=json
    )
    folder.keep_earlier(directory, json.loads(text))
    if hasattr(result, "model"):
        dataclasses.replace(result.model, reading=dict(reading or {})).save(directory)
    else:
        table = to_csv(result.table[_TABLE_COLUMNS].round(2))
        storage.write(directory / "table.csv", table.encode())
    storage.write(directory / "result.json", text.encode())
    storage.write(directory / "report.html", page.encode())
