"""A sweep's folder: which sweep it holds, how its fits are labelled, and how users open it."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from whiteout_jax.aliases import Setting
from whiteout_jax.data import storage
from whiteout_jax.data.storage import Arrays
from whiteout_jax.tuning import format1
from whiteout_jax.tuning.fits import Entry
from whiteout_jax.tuning.grid_labels import Label, coords_of, scalars_of_each
from whiteout_jax.tuning.scores import Layout, Scores
from whiteout_jax.tuning.store import Store, pack_ids, unpack_ids

Place = tuple[bytes, tuple[int, ...]]  # The identity of a setting, and a replica's labels.


class StoredGrid(NamedTuple):
    """A layout, with each setting's identity and values. A gap in the grid has None."""

    layout: Layout
    ids: list[bytes | None]
    values: list[dict[str, Label]]


class Folder:
    """The labels that sweeps have put on a store's fits."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.manifests = []
        previous = None
        for note in store.notes["manifest"]:
            # Jobs that start together each store the same one, and a large grid's is slow to read.
            if previous is None or not np.array_equal(note["json"], previous):
                self.manifests.append(storage.decode_json(note["json"]))
            previous = note["json"]
        self.fits: dict[Place, bytes] = {}
        for note in store.notes["places"]:
            replicas = map(tuple, note["replicas"].tolist())
            places = zip(unpack_ids(note["settings"]), replicas, strict=True)
            self.fits.update(zip(places, unpack_ids(note["fits"]), strict=True))

    def claim(
        self, inputs: dict[str, str], code: str, programs: dict[str, list[str]], grid: StoredGrid
    ) -> None:
        """Takes the folder if it is new or holds this sweep, perhaps on another grid.

        Args:
            inputs: A digest of each input that must not change, by the name that a refusal gives.
            code: What a refusal calls the programs.
            programs: The digests of the programs, by the name of the settings' structure.
            grid: What is to be run.
        """
        directory, versions = self.store.directory, storage.versions("jax", "flax", "optax")
        if format1.files(directory):
            raise ValueError(
                f"{directory} holds a sweep in format 1, which is read-only. `open_sweep` and "
                "`open_weights` read it. Choose another folder to train in."
            )
        for stored in self.manifests:
            storage.require_same(directory, stored["question"], inputs)
            what = code
            if stored["versions"] != versions:
                what += f" (or needs {stored['versions']}, which made it)"
            for name, digests in stored["programs"].items():
                if name in programs and not set(digests) & set(programs[name]):
                    storage.require_same(directory, {what: digests}, {what: programs[name]})
        known = {name for stored in self.manifests for name in stored["programs"]}
        if known and not known & set(programs):  # Nothing shows that the code is the same.
            what = "kinds of setting (to add these, list one of its own settings too)"
            storage.require_same(directory, {what: known}, {what: set(programs)})
        manifest = {
            "question": inputs,
            "programs": programs,
            "versions": versions,
            "layout": dataclasses.asdict(grid.layout),
            "ids": [setting.hex() for setting in grid.ids if setting],
            "values": grid.values,
        }
        text = storage.encode_json(manifest)
        earlier = self.store.notes["manifest"]
        if not earlier or not np.array_equal(text, earlier[-1]["json"]):
            self.store.add_note("manifest", {"json": text})

    def place(self, fits: Mapping[Place, bytes]) -> None:
        """Notes which fit belongs at each place of the grid."""
        new = {place: fit for place, fit in fits.items() if self.fits.get(place) != fit}
        if new:
            settings, replicas = zip(*new, strict=True)
            note = {"settings": pack_ids(settings), "replicas": np.array(replicas, np.int32)}
            self.store.add_note("places", {**note, "fits": pack_ids(list(new.values()))})
            self.fits.update(new)

    def entries(self, setting: bytes | None, replica: tuple[int, ...]) -> Sequence[Entry]:
        """All that is stored of the fit at a place."""
        fit = self.fits.get((setting, replica)) if setting else None
        return self.store.entries.get(fit, ()) if fit else ()

    def grid(self) -> StoredGrid:
        """A grid that has every setting and seed that was ever asked of the folder."""
        if not self.manifests:
            raise FileNotFoundError(f"{self.store.directory} holds no sweep.")
        grids = []
        for manifest in self.manifests:
            ids: list[bytes | None] = [bytes.fromhex(one) for one in manifest["ids"]]
            grids.append(StoredGrid(Layout(**manifest["layout"]), ids, manifest["values"]))
        whole = grids[0]
        for later in grids[1:]:
            whole = _union(whole, later)
        layouts = [grid.layout for grid in grids]
        layout = dataclasses.replace(
            whole.layout,
            replicas=max((one.replicas for one in layouts), key=lambda dims: len(dims["seed"])),
            stops=sorted({stop for one in layouts for stop in one.stops}),
        )
        return whole._replace(layout=layout)


def _union(old: StoredGrid, new: StoredGrid) -> StoredGrid:
    """The one that covers the other; else the union of their axes; else a list of settings."""
    old_ids, new_ids = set(old.ids) - {None}, set(new.ids)
    if old_ids <= new_ids:
        return new
    if new_ids <= old_ids:
        return old
    values = dict(zip(old.ids + new.ids, old.values + new.values, strict=True))
    values.pop(None, None)
    dims = _joined_axes(old.layout, new.layout)
    if dims and not _fixed_values_differ(old, new, dims):
        by_point = {tuple(row[name] for name in dims): one for one, row in values.items()}
        if len(by_point) == len(values):
            ids = [by_point.get(point) for point in itertools.product(*dims.values())]
            layout = dataclasses.replace(new.layout, settings=dims)
            return StoredGrid(layout, ids, [values.get(one, {}) for one in ids])
    rows = list(values.values())
    listed: dict[str, list[Label]] = {"setting": list(range(len(rows)))}
    layout = dataclasses.replace(new.layout, settings=listed, coords=coords_of(rows))
    return StoredGrid(layout, list(values), rows)


def _fixed_values_differ(old: StoredGrid, new: StoredGrid, axes: Collection[str]) -> bool:
    """Whether an argument that is no axis, and that each grid holds fixed, differs between them."""
    for name in set(new.values[0]) - set(axes):
        before = {row.get(name) for row in old.values if row}
        now = {row.get(name) for row in new.values if row}
        if len(before) == len(now) == 1 and before != now:
            return True
    return False


def _joined_axes(old: Layout, new: Layout) -> dict[str, list[Label]] | None:
    """The labels of both along each axis, if they are plain grids with the same axes."""
    if list(old.settings) != list(new.settings) or "setting" in new.settings:
        return None
    if old.coords or new.coords:
        return None
    return {
        name: list(dict.fromkeys(labels + new.settings[name]))
        for name, labels in old.settings.items()
    }


def open_sweep(directory: str | Path) -> xr.Dataset:
    """The results in the folder of a `sweep` or `map_trials`, finished or not, as xarray.

    None of the code that made them is needed. "finished" marks the fits that have a result, and
    `.to_dataframe()` gives a table. A sweep that was measured more than once has an "epoch" axis.
    A folder that was grown shows every setting and seed that it holds.

    Args:
        directory: The folder. Other jobs may still be writing to it.

    Returns:
        Each metric or output, with the shape grid x seeds x folds (if it is a sweep's) x its own
        shape. Its attributes are the versions of the packages that made it.

    Examples:
        >>> import tempfile, whiteout_jax as wj
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = wj.map_trials(lambda s, key: {"twice": 2 * s}, [1.0], key=0, directory=folder)
        ...     wj.open_sweep(folder)["twice"].values.tolist()
        [[2.0]]
    """
    storage.require_local(directory)
    if format1.files(Path(directory)):
        scores, versions = format1.scores(Path(directory))
    else:
        folder = Folder(Store(directory))
        grid = folder.grid()
        scores, versions = Scores(grid.layout), folder.manifests[-1]["versions"]
        scores.record_entries(
            (position, column, entry)
            for position, setting in enumerate(grid.ids)
            for column, replica in enumerate(grid.layout.replica_labels())
            for entry in folder.entries(setting, replica)
            if entry.record.outputs
        )
    return scores.dataset(by_epoch=len(scores.layout.stops) > 1).assign_attrs(versions)


def open_weights(
    directory: str | Path, setting: int | Setting, seed: int = 0, fold: int = 0, dataset: int = 0
) -> Arrays:
    """The weights of a model that `sweep(..., keep_models=True, directory=...)` stored.

    It needs none of the code that made them, and works under any version of JAX.

    Args:
        directory: The sweep's folder.
        setting: Its position in the grid as `open_sweep` shows it, counted along the last axis
            first. Or its values, such as `{"sigma2": 0.1, "gamma": 1.0}`, or the setting itself.
            Prefer these once a folder has grown, as its positions need not be those of your grid.
        seed: Which seed.
        fold: Which fold.
        dataset: Which data set.

    Returns:
        NumPy arrays by their paths in the model, such as "layers.0.kernel". They include state that
        is not trained, such as BatchNorm's. After `standardize=True` they take standardised inputs.

    Examples:
        >>> import tempfile, optax, whiteout_jax as wj
        >>> x = np.random.default_rng(0).normal(size=(32, 4))
        >>> y = (x[:, 0] > 0).astype(int)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = wj.sweep(
        ...         lambda noise, rngs: wj.MLP((4, 2), noise=noise, rngs=rngs),
        ...         wj.grid(wj.Whiteout, sigma2=[0.1, 100.0]), x, y,
        ...         optimizer=optax.sgd(0.5), epochs=50, key=0, keep_models=True, directory=folder,
        ...     )
        ...     weights = wj.open_weights(folder, {"sigma2": 0.1}, fold=2)
        >>> {name: array.shape for name, array in weights.items()}
        {'layers.0.bias': (2,), 'layers.0.weight': (2, 4)}
    """
    storage.require_local(directory)
    directory, state = Path(directory), None
    if format1.files(directory):
        layout = format1.scores(directory)[0].layout
        position = _position(setting, layout.setting_labels())
        replica = layout.replica(dataset=dataset, seed=seed, fold=fold)
        state = format1.state(directory, position, replica, layout.stops[-1])
    else:
        folder = Folder(Store(directory))
        layout, ids, values = folder.grid()
        labels = layout.replica_labels()[layout.replica(dataset=dataset, seed=seed, fold=fold)]
        for entry in folder.entries(ids[_position(setting, values)], labels):
            if entry.record.epoch == layout.stops[-1] and entry.record.load_state:
                state = entry.state()
    if state is None:
        raise ValueError(
            f"{directory} has no weights for that fit. They are stored with keep_models=True, for "
            "fits that were trained to the end."
        )
    weights = storage.under("params.", state) | storage.under("carried.", state)
    return {name.removesuffix(".value"): array for name, array in sorted(weights.items())}


def _position(setting: int | Setting, rows: Sequence[dict[str, Label]]) -> int:
    """The position of the one setting that a position, some values or a setting picks."""
    if isinstance(setting, numbers.Integral):
        if not -len(rows) <= int(setting) < len(rows):
            raise IndexError(f"The sweep has {len(rows)} settings, so no position {setting}.")
        return int(setting) % len(rows)
    known = sorted({name for row in rows for name in row})
    wanted = next(scalars_of_each([setting]))
    unknown = sorted(set(wanted) - set(known))
    if unknown and isinstance(setting, Mapping):
        raise ValueError(f"The sweep's settings have no {unknown[0]!r}. They have {known}.")
    wanted = {name: value for name, value in wanted.items() if name in known}
    found = []
    for position, row in enumerate(rows):
        if all(_equal(row.get(name), value) for name, value in wanted.items()):
            found.append(position)
    if len(found) != 1:
        raise ValueError(
            f"{len(found)} settings of the sweep match {wanted}. Give values of {known} that pick "
            "one, or its position."
        )
    return found[0]


def _equal(stored: Label | None, given: Label) -> bool:
    if isinstance(stored, numbers.Real) and isinstance(given, numbers.Real):
        return math.isclose(stored, given, rel_tol=1e-6)
    return str(stored) == str(given)
