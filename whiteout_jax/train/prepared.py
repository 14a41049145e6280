"""One call of a fit: from the user's arguments, through the compiled programs, to the result."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from flax import nnx
from jax import Array

from whiteout_jax.aliases import Data, PyTree
from whiteout_jax.noise.sampling import as_key
from whiteout_jax.programs.program import compiling_quickly
from whiteout_jax.train import objectives
from whiteout_jax.train.batches import first_rows, padded_length, require_count
from whiteout_jax.train.captured import captured_by_model
from whiteout_jax.train.compiled import CompiledFit, FitOptions
from whiteout_jax.train.functional import Model, as_module
from whiteout_jax.train.inputs import Source, read_sources
from whiteout_jax.train.loop import progress_bar
from whiteout_jax.train.losses import Loss
from whiteout_jax.train.optimizers import Optimizer
from whiteout_jax.train.placement import Placement
from whiteout_jax.train.result import FitResult
from whiteout_jax.train.signals import termination_raises
from whiteout_jax.train.step import Frame, state_like
from whiteout_jax.train.trainer import Checkpoint, Trainer

_MOST_TRACES_KEPT = 16


@dataclasses.dataclass(eq=False, repr=False)
class PreparedFit:
    """See `prepare_fit`, whose arguments these are.

    Attributes:
        once: Whether it will be called just once, so that no trace need be kept, and a brief
            fit is better compiled quickly than well.
    """

    optimizer: Optimizer
    batch_size: int | None
    loss: str | Loss | None
    objective: objectives.ObjectiveChoice
    metrics: Mapping[str, Loss] | None
    patience: int | None
    trainable: nnx.filterlib.Filter
    devices: Sequence[jax.Device] | None
    once: bool = False

    def __post_init__(self) -> None:
        for name, count in (("batch_size", self.batch_size), ("patience", self.patience or None)):
            if count is not None:
                require_count(name, count)
        if self.devices is not None and not _are_devices(self.devices):
            raise ValueError(f"devices must be a list like jax.devices(), not {self.devices!r}.")
        self._traces: collections.deque[tuple[object, CompiledFit]]
        self._traces = collections.deque(maxlen=_MOST_TRACES_KEPT)

    def __call__(
        self,
        model: Model,
        x: Data,
        y: Data = None,
        *,
        epochs: int,
        key: Array | int,
        sample_weight: Data = None,
        validation: Data = None,
        resume: FitResult | None = None,
        progress: bool | None = None,
    ) -> FitResult:
        """Trains a copy of `model`. The arguments and the result are those of `fit`."""
        first_epoch = resume.epoch if resume else 0
        require_count("epochs", epochs)
        if validation is None and (self.patience is not None or self.metrics):
            raise ValueError("patience and metrics need `validation=(x, y)`.")
        if epochs <= first_epoch:
            raise ValueError(f"epochs counts the {first_epoch} that are done, so it must be more.")
        key = as_key(key)
        given, held_out = read_sources(
            x, y, sample_weight, validation, first_epoch=first_epoch, epochs=epochs
        )
        if given.stream and self.batch_size is not None:
            raise ValueError("A stream brings its own batches, so batch_size must be None.")
        if not isinstance(model, nnx.Module):
            model = as_module(model, key, first_rows(given.rows.x, self.batch_size))
        objective = objectives.choose_objective(self.objective, self.loss, given.rows.y)
        training = self._padded(given) if objectives.ignores_padding(model, objective) else given

        graph, variables = nnx.split(model)
        compiled = self._compiled(model, graph, variables, key, training, held_out, objective)
        if not given.stream:  # A stream's batches are checked as they come.
            compiled.check.source(given)
        if held_out:
            compiled.check.source(held_out)

        member = compiled.member(variables, key, training)
        state, frame = compiled.start(member, epochs)
        validate = compiled.validator(member, held_out) if held_out else None
        trainer = Trainer(
            state, compiled.advancer(member, training), validate, self.patience or None
        )
        if resume:
            state = state_like(
                state, resume.model, resume.optimizer_state, resume.step, self.trainable
            )
            trainer.resume(Checkpoint(resume.epoch, compiled.placement.put(state)), resume.history)
        del state  # Its memory is free once the trainer has moved on.
        is_brief = self.once and compiled.is_brief(epochs)
        with (
            compiling_quickly() if is_brief else contextlib.nullcontext(),
            _attaching_result(trainer, frame, compiled.placement),
            termination_raises(),
            progress_bar(progress, total=epochs, unit="epoch") as bar,
        ):
            trainer.train(epochs, bar, streamed=training.stream is not None)
        return _result(trainer, frame, compiled.placement)

    def _padded(self, training: Source) -> Source:
        """Fills the last batch with rows of no weight. Sharded rows stay where they are."""
        rows = training.rows
        if training.stream or Placement.as_given(None, rows).mesh is not None:
            return training
        length = padded_length(len(rows.weight), self.batch_size)
        return dataclasses.replace(training, rows=rows.padded(length))

    def _compiled(
        self,
        model: nnx.Module,
        graph: nnx.GraphDef,
        variables: nnx.State,
        key: Array,
        training: Source,
        held_out: Source | None,
        objective: objectives.Objective,
    ) -> CompiledFit:
        """The programs of an earlier call if a new trace would give the same, or else new ones."""
        metrics = dict(self.metrics or {})
        options = FitOptions(
            self.optimizer, objective, self.batch_size, metrics, self.trainable, self.devices
        )
        if self.once:
            return CompiledFit(graph, variables, key, training, held_out, options)
        arrays = (variables, key, training.rows, held_out.rows if held_out else None)
        is_streamed = training.stream is not None
        reads = captured_by_model(model, variables, options)
        signature = (_describe(arrays), is_streamed, reads, graph)
        for known, compiled in list(self._traces):
            with contextlib.suppress(ValueError):  # Arrays in a static attribute do not compare.
                if known == signature:
                    return compiled
        compiled = CompiledFit(graph, variables, key, training, held_out, options)
        self._traces.appendleft((signature, compiled))
        return compiled


def _are_devices(devices: object) -> bool:
    if not isinstance(devices, Sequence) or not devices:
        return False
    return all(isinstance(device, jax.Device) for device in devices)


def _describe(arrays: PyTree) -> object:
    """The structure of a tree, and its arrays' types and places."""
    leaves, structure = jax.tree.flatten(arrays)
    types = [jax.typeof(leaf) for leaf in leaves]
    places = [leaf.sharding if getattr(leaf, "committed", False) else None for leaf in leaves]
    return structure, types, places


def _result(trainer: Trainer, frame: Frame, placement: Placement) -> FitResult:
    epoch, state = trainer.best or trainer.good
    frame, state = placement.release((frame, state))
    history = {name: np.asarray(values) for name, values in trainer.history.items()}
    return FitResult(frame.model_at(state), history, epoch, state.optimizer, int(state.step))


@contextlib.contextmanager
def _attaching_result(trainer: Trainer, frame: Frame, placement: Placement) -> Iterator[None]:
    """Gives any exception the result of the last good epoch, so that no training is lost."""
    try:
        yield
    except BaseException as error:
        good = _result(trainer, frame, placement) if trainer.good.epoch else None
        vars(error)["result"] = good
        if good:
            error.add_note(f"This exception's `result` has the model after epoch {good.epoch}.")
        raise
