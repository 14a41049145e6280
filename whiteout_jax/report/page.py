"""Writes a result's folder: the model, `result.json`, and one self-contained `report.html`."""

import base64
import dataclasses
import io
import json
import math
import warnings
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from whiteout_jax.data import storage
from whiteout_jax.report import plots

RESULT_FORMAT = 1


def _embedded(plot: str, result: Any) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The tables show every name in full.
        getattr(plots, plot)(result).savefig(buffer, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _table(frame: pd.DataFrame) -> str:
    frame = frame.reset_index()
    return frame.to_html(float_format="{:.3g}".format, border=0, index=False, na_rep="–")


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_report(
    result: Any,
    directory: str | Path,
    *,
    config: dict[str, Any] | None = None,
    reading: dict[str, Any] | None = None,
) -> None:
    """Saves a result of `tune` or `compare`.

    Args:
        result: The result.
        directory: Gets `model.safetensors`, `result.json` and `report.html`.
        config: What reruns it, to record.
        reading: Defaults for reading the files that the model is given.
    """
    directory, tuning = Path(directory), getattr(result, "tuning", result)
    dataclasses.replace(result.model, reading=reading or {}).save(directory)
    summary = {"format": RESULT_FORMAT, **result.summary(), "notes": tuning.notes, "config": config}
    storage.write(directory / "result.json", json.dumps(_strict(summary), indent=1).encode())
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html").render(
        result=result, tuning=tuning, summary=summary, plot=_embedded, table=_table, json=json
    )
    storage.write(directory / "report.html", page.encode())
