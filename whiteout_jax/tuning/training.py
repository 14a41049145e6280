"""Training a model, as a trial for the engine."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from whiteout_jax.nn.taps import traced_leaves
from whiteout_jax.noise.sampling import derive
from whiteout_jax.train import objectives
from whiteout_jax.train.batches import Batch, Rows, Stream
from whiteout_jax.train.loop import Loop, Member, Run
from whiteout_jax.train.programs import Outline
from whiteout_jax.train.step import Learner, TrainState, all_finite
from whiteout_jax.tuning import replicas, trees
from whiteout_jax.tuning.store import Arrays

# Part of a stored sweep's identity. Raise it when a builder with a token computes something else.
_TOKEN_REVISION = "0.1.0"


@functools.lru_cache(64)
def _known_outlines(token: Any) -> dict[Any, tuple[Outline, bool]]:
    return {}


def initial_rngs(key: Array) -> nnx.Rngs:
    return nnx.Rngs(derive(key, 2))  # The loop takes 0 and 1.


@dataclasses.dataclass(eq=False)
class Training:
    """Trains `build(setting, rngs)` on a fold and scores it. See `sweep` for the fields."""

    build: Callable[[Any, nnx.Rngs], Any]
    optimizer: Any
    objective: objectives.Objective
    folds: Sequence[replicas.Fold]  # One for each replica.
    stops: Sequence[int]
    batch_size: int | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    preprocess: replicas.Preprocess | None = None
    stream: Stream | None = None
    streamed_sample: Batch | None = None
    trainable: Any = nnx.Param
    keep_predictions: bool = False

    def __post_init__(self) -> None:
        self._load = functools.lru_cache(16)(self._prepared_rows)  # Chunks come fold by fold.

    @property
    def token(self) -> Any:
        """A builder with a `token` promises that this also fixes the optimizer and the loss.

        Later sweeps with an equal one then skip tracing, and pad more to share their shapes.
        """
        token = getattr(self.build, "token", None)
        return token and (token, self.batch_size, self.keep_predictions, self._most_held_out)

    def learner(self, member: Member) -> Learner:
        optimizer = self.optimizer
        if callable(optimizer) and not isinstance(optimizer, optax.GradientTransformation):
            optimizer = optimizer(member.setting)
        model = self.build(member.setting, initial_rngs(member.key))
        return Learner(model, optimizer, self.objective, self.trainable)

    def prepare(self, settings: Sequence[Any], key: Array, *, weighted: bool) -> np.ndarray:
        """Looks at a model of each structure, before anything is compiled. Returns the kinds."""
        self.lengths = [(len(fold.train), len(fold.validation)) for fold in self.folds]
        tables = {id(fold.table): fold.table for fold in self.folds}.values()
        pads, convolves = not self.metrics and not self.stream, False
        self._outlines = {}
        batch = self._sample(self.load(0, "train"))

        def inspect(setting: Any) -> tuple[Outline, bool]:
            paddable = []

            def forward(key: Array, traced: Batch) -> Array:
                model = self.learner(Member(setting, key, None)).model
                paddable.append(objectives.ignores_padding(model, self.objective))
                for table in tables:
                    sample = traced._replace(y=table.y)
                    objectives.check_targets(model, self.objective, sample, weighted=weighted)
                return self.objective(model, traced, key)

            return Outline.of(jax.make_jaxpr(forward)(key, batch)), paddable[0]

        for table in tables:
            objectives.check_inputs(self.objective, table.x)
        token = getattr(self.build, "token", None)
        known = _known_outlines((token, -(-len(batch.weight) // 32))) if token else {}
        for setting in settings:
            if (structure := _structure(setting)) not in known:
                known[structure] = inspect(setting)
            self._outlines[structure], paddable = known[structure]
            pads &= paddable
            convolves |= self._outlines[structure].convolves_on_cpu
        if pads:
            self._load.cache_clear()
            self.lengths = replicas.common_lengths(
                self.folds, self.batch_size, 32 if hasattr(self.build, "token") else 8
            )
        self._most_held_out = max(length for _, length in self.lengths)
        self.loop = Loop(
            self.learner,
            batch_size=self.batch_size,
            stream=self.stream,
            scanned=not convolves,
            history=False,
        )
        return np.unique(self.lengths, axis=0, return_inverse=True)[1].reshape(-1)

    def _sample(self, rows: Rows | None) -> Batch:
        if rows is None:
            assert self.streamed_sample
            return self.streamed_sample
        return jax.tree.map(lambda a: a[: self.batch_size], rows.whole())

    def load(self, replica: int, part: str) -> Rows | None:
        return self._load(replica, part)

    def _prepared_rows(self, replica: int, part: str) -> Rows | None:
        fold, is_train = self.folds[replica], part == "train"
        if is_train and self.stream:
            return None
        rows = fold.rows(part)
        if self.preprocess:
            rows = self.preprocess(rows if is_train else fold.rows("train"))(rows)
        return rows.padded(self.lengths[replica][not is_train])

    def outline(self, member: Member) -> Outline:
        return self._outlines[_structure(member.setting)]

    def describe(self, member: Member) -> str:
        if self.token:
            return repr((self.token, _TOKEN_REVISION))
        numbers, rebuild = traced_leaves(member)

        def sketch(numbers: Any, held_out: Rows) -> Any:
            member = rebuild(numbers)
            learner = self.learner(member)
            state, _ = learner.step(learner.start(), self._sample(member.data), member.key)
            return state, self._score(member._replace(data=held_out), state)

        return trees.program_text(sketch, numbers, self.load(0, "validation"))

    def start(self, run: Run) -> TrainState:
        return run(self.loop.start, None)

    def advance(self, run: Run, state: Any, replica: int, first: int, last: int) -> Any:
        return self.loop.advance(run, state, self.lengths[replica][0], first, last)[0]

    def measure(self, run: Run, state: Any) -> Arrays:
        return trees.named_arrays(run(self._score, state, part="validation"))

    def _score(self, member: Member, state: TrainState) -> dict[str, Array]:
        model, batch = self.learner(member).model_at(state), member.data.whole()
        scores = objectives.evaluate(model, self.objective, self.metrics, batch, member.key)
        healthy = all_finite((state.params, scores["loss"]))
        scores = {name: jnp.where(healthy, score, jnp.nan) for name, score in scores.items()}
        if self.keep_predictions:
            outputs = objectives.predict(model, batch.x)
            extra = [(0, self._most_held_out - len(outputs))] + [(0, 0)] * (outputs.ndim - 1)
            scores["predictions"] = jnp.pad(outputs, extra)
        return {**scores, "diverged": ~healthy}


def _structure(setting: Any) -> Any:
    leaves, structure = jax.tree.flatten(setting)
    numeric = (float, np.generic, np.ndarray)
    return structure, tuple(np.shape(a) if isinstance(a, numeric) else a for a in leaves)
