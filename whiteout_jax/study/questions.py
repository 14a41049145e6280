"""What a result depends on, so that a folder can tell it from the answer to another question."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from whiteout_jax.data import storage

if TYPE_CHECKING:  # They are slow to import, and a refusal should be quick.
    from whiteout_jax.study.problem import Problem
    from whiteout_jax.study.recipe import Recipe

Question = dict[str, object]  # By the names that a refusal gives. JSON can hold the values.


def about_table(command: str, problem: "Problem", recipe: "Recipe", **options: object) -> Question:
    """What the result of `tune` or `compare` depends on."""
    names = [problem.target, list(problem.features.columns), problem.classes]
    question: Question = {
        "commands": command,
        "data": storage.digest(problem.x, problem.y, problem.weight, problem.units),
        "names of the target, columns or classes": storage.digest(json.dumps(names, default=str)),
    }
    for name, value in (dataclasses.asdict(recipe) | options).items():
        question[f"options ({name})"] = value
    # Through JSON, so that it equals the stored one: NumPy's numbers become Python's.
    return json.loads(json.dumps(question, default=lambda value: value.item()))


def about_experiment(config: Mapping[str, Any]) -> Question:
    """An experiment may be run again with other methods or epochs, but not on other data."""
    sources = set()
    for setting in config["settings"].values():
        parts = [str(setting["data"].get(key)) for key in ("source", "file", "target")]
        sources.add(" ".join(parts))
    return {"commands": "run", "data": sorted(sources)}
