"""Guards a result's folder, so that no result is ever overwritten."""

import itertools
import json
from pathlib import Path
from typing import Any

from whiteout_jax.data import storage
from whiteout_jax.study import questions

RESULT_FORMAT = 2


def stored_result(directory: Path) -> dict[str, Any] | None:
    """The contents of a folder's `result.json`, if it has one."""
    path = directory / "result.json"
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format"])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged, or not ours. Choose another folder.") from None
    if version > RESULT_FORMAT:
        raise ValueError(f"{path} has result format {version}. Upgrade whiteout_jax.")
    return dict(stored)


def require_free(directory: Path, question: questions.Question) -> None:
    """Refuses a folder that cannot be written, or that holds the answer to another question."""
    storage.require_local(directory)
    stored = stored_result(directory)
    if stored:
        storage.require_same(directory, _question_of(stored, directory), question)
    with storage.writing_to(directory):
        pass


def _question_of(stored: dict[str, Any], directory: Path) -> questions.Question:
    if "question" in stored:
        return dict(stored["question"])
    if "experiment" in stored:  # Format 1 recorded no question.
        return questions.about_experiment(stored["experiment"])
    raise ValueError(
        f"{directory} holds a result of release 0.2.0 or earlier, whose recipe was another. "
        "Nothing was changed: choose another folder, or delete this one."
    )


def keep_earlier(directory: Path, summary: dict[str, Any]) -> None:
    """Moves a different answer to the same question into `earlier/1`, `earlier/2` and so on."""
    own = "table.csv" if "experiment" in summary else "model.safetensors"
    present = [name for name in ("result.json", "report.html", own) if (directory / name).exists()]
    stored = stored_result(directory) or {}
    if not present or {**stored, "config": None} == {**summary, "config": None}:
        return
    numbered = (directory / "earlier" / str(number) for number in itertools.count(1))
    earlier = next(folder for folder in numbered if not folder.exists())
    with storage.writing_to(earlier):
        for name in present:
            (directory / name).rename(earlier / name)
