"""The group-lasso extension of whiteout (Table I's gag)."""

import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from whiteout_jax.noise import meshes
from whiteout_jax.noise.base import GaussianNoise, Number, safe_sqrt, static
from whiteout_jax.noise.whiteout import (
    EPS,
    power_slope,
    relative_phi,
    relative_strength,
    whiteout_phi,
)

_NEWTON_STEPS = 12


def _is_matrix(value: object) -> bool:
    if not isinstance(value, list | tuple | np.ndarray | Array):
        return False
    return all(np.ndim(row) == 1 for row in value)


class GroupLasso(GaussianNoise):
    """Noise that acts as a group lasso, and so removes whole groups of weights (Table I's gag).

    Each of the p_g weights of a group g adds the variance σ² sqrt(w_g' K_g w_g) / p_g.

    Attributes:
        sigma2: σ², the strength of the noise.
        groups: A label for each position along `axis`. By default each is its own group.
        K: A positive-definite matrix for each group, in the order of the sorted labels.
        whole: If true, a group spans all other axes, so that whole inputs are removed. If false,
            each receiving unit has its own groups, as in the paper.
        axis: The axis of the kernel that is grouped, or several taken as one. By default the
            inputs, which in a Flax kernel are the last axis but one.
        eps: Norms within this of zero are smoothed, as weights are by `Whiteout`.
        gamma: In [1, 2). The norm is raised to the power 2 - γ. Above 1, that spares the groups
            that matter and removes more of the others.
        relative: Measures each group's norm against the layer's typical one, as for `Whiteout`.
            A network then cannot make the noise negligible by growing its first layer.

    Examples:
        >>> noise = GroupLasso(1.0, groups=[0, 0, 1])
        >>> noise.phi(jnp.array([3.0, 4.0, 2.0])).round(3).tolist()
        [2.5, 2.5, 2.0]
    """

    sigma2: Number
    groups: Sequence[int | str] | None = static(default=None)
    K: Sequence[Array] | None = None
    whole: bool = static(default=False)
    axis: int | tuple[int, ...] | None = static(default=None)
    eps: Number = EPS
    gamma: Number = 1.0
    relative: bool = static(default=False, kw_only=True)

    def validate(self) -> None:
        self.require("sigma2")
        self.require("eps")
        self.require("gamma", low=1, high=2)
        if self.axis is not None:  # Structure must be hashable, which an array is not.
            axis = np.asarray(self.axis).tolist()
            object.__setattr__(self, "axis", tuple(axis) if isinstance(axis, list) else axis)
        if self.groups is not None:
            if np.ndim(self.groups) != 1:
                raise ValueError(f"groups needs a label for each input, not {self.groups!r}.")
            codes = np.unique(np.asarray(self.groups), return_inverse=True)[1]
            object.__setattr__(self, "groups", tuple(codes.tolist()))
        if self.K is not None:
            object.__setattr__(self, "K", tuple(jnp.asarray(k, float) for k in self.K))
            self._validate_matrices(self.K)

    @classmethod
    def is_one_value(cls, name: str, value: object) -> bool:
        if not isinstance(value, list | tuple | range | np.ndarray | Array) or not len(value):
            return False
        if name == "K":  # One value holds a matrix for each group, and they may differ in size.
            return all(map(_is_matrix, value))
        if name == "axis":
            return isinstance(value, tuple)
        are_labels = all(np.ndim(label) == 0 and label is not None for label in value)
        return name == "groups" and are_labels

    def _validate_matrices(self, matrices: Sequence[Array]) -> None:
        if self.groups is None:
            raise ValueError("K needs `groups`.")
        expected = [(size, size) for size in np.bincount(self.groups).tolist()]
        shapes = [matrix.shape for matrix in matrices]
        if shapes != expected:
            raise ValueError(f"K must hold matrices of shapes {expected}, not {shapes}.")
        for group, matrix in enumerate(matrices):
            try:
                known = np.asarray(matrix)
            except jax.errors.TracerArrayConversionError:
                continue
            if not np.allclose(known, known.T, atol=1e-6) or np.linalg.eigvalsh(known)[0] <= 0:
                raise ValueError(f"K[{group}] must be symmetric and positive definite.")

    @property
    def _grouped_axis_count(self) -> int:
        return len(self.axis) if isinstance(self.axis, tuple) else 1

    def _order(self, ndim: int) -> list[int]:
        """The kernel's axes, with the grouped ones first."""
        chosen = max(ndim - 2, 0) if self.axis is None else self.axis
        first = list(np.lib.array_utils.normalize_axis_tuple(chosen, ndim, "axis"))
        return first + [axis for axis in range(ndim) if axis not in first]

    def _to_rows(self, w: Array) -> Array:
        """The grouped axes become the first. The others become one, unless any may be sharded."""
        moved = w.transpose(self._order(w.ndim))
        grouped = self._grouped_axis_count
        rows = math.prod(moved.shape[:grouped])
        if self.groups is not None and len(self.groups) != rows:
            raise ValueError(f"groups has {len(self.groups)} labels for {rows} rows of weights.")
        if meshes.may_be_sharded(w) and w.ndim > grouped:
            return moved.reshape(rows, *moved.shape[grouped:])
        return moved.reshape(rows, -1)

    def _from_rows(self, rows: Array, like: Array) -> Array:
        """Undoes `_to_rows`. A value that stands for a whole row is repeated along it."""
        order = self._order(like.ndim)
        moved_shape = [like.shape[axis] for axis in order]
        if rows.ndim > 2:
            row_shape = moved_shape[self._grouped_axis_count :]
        else:
            row_shape = [like.size // len(rows)]
        full = jnp.broadcast_to(rows, (len(rows), *row_shape))
        return full.reshape(moved_shape).transpose(np.argsort(order))

    def _group_sum(self, rows: Array) -> Array:
        """Each entry becomes the sum over its group."""
        if self.whole:
            rows = rows.sum(range(1, rows.ndim), keepdims=True)
        if self.groups is None:
            return rows
        codes = np.asarray(self.groups)
        return jax.ops.segment_sum(rows, codes, int(codes.max()) + 1)[codes]

    def _group_size(self, rows: Array) -> np.ndarray:
        """p_g for each row, in a shape that broadcasts against the rows."""
        size = np.asarray(math.prod(rows.shape[1:]) if self.whole else 1)
        if self.groups is not None:
            members = np.bincount(self.groups)[np.array(self.groups)]
            size = size * np.expand_dims(members, tuple(range(1, rows.ndim)))
        return size.astype(rows.dtype)

    def _blockwise(self, matrices: Sequence[Array], rows: Array) -> Array:
        """Multiplies the rows of each group by that group's matrix."""
        blocks, positions = [], []
        for group, matrix in enumerate(matrices):
            members = np.flatnonzero(np.asarray(self.groups) == group)
            blocks.append(jnp.tensordot(matrix, rows[members], 1))
            positions.append(members)
        original_order = np.argsort(np.concatenate(positions))
        return jnp.concatenate(blocks)[original_order]

    def _norms(self, rows: Array) -> Array:
        """Each entry becomes the norm of its group."""
        weighted = rows if self.K is None else self._blockwise(self.K, rows)
        return safe_sqrt(self._group_sum(rows * weighted))

    def phi(self, w: Array) -> Array:
        rows = self._to_rows(w)
        norm = self._norms(rows)
        strength = self.sigma2 / self._group_size(rows)
        formula = relative_phi if self.relative else whiteout_phi
        return self._from_rows(formula(norm, strength, 0.0, self.gamma, self.eps), w)

    def unguarded(self) -> Self:
        return self.replace(eps=0.0)

    def smooth(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def shrink(self, w: Array, gradient: Array, step: Array, kappa: Array) -> Array:
        rows = self._to_rows(w)

        def group_mean(values: Array) -> Array:
            values = self._to_rows(jnp.broadcast_to(values, w.shape))
            return self._group_sum(values) / self._group_size(rows)

        # The closed form needs one step size in a group; the harmonic mean is a safe one.
        step = 1 / group_mean(1 / step)
        target = rows - step * self._to_rows(gradient)
        strength = group_mean(kappa) * self.sigma2
        old_norm = self._norms(rows)
        if self.relative:
            size = self._group_size(rows)
            strength = size * relative_strength(strength / size, old_norm, self.gamma)
        threshold = step * strength * power_slope(old_norm, self.gamma)
        if self.K is not None:
            return self._from_rows(self._shrink_in_metric(self.K, target, threshold), w)
        norm = safe_sqrt(self._group_sum(target * target))
        shrunk = jnp.where(norm <= threshold, 0, target * (1 - threshold / (norm + 1e-30)))
        return self._from_rows(shrunk, w)

    def _shrink_in_metric(
        self, matrices: Sequence[Array], target: Array, threshold: Array
    ) -> Array:
        """The proximal map of the norm sqrt(w' K w), by Newton's method on the new norm N.

        Along an eigenvector of K with the eigenvalue k, the target's coordinate v becomes
        v N / (N + threshold k). N is right when Σ k (v / (N + threshold k))² = 1.
        """
        eigenvalues, eigenvectors = zip(*map(jnp.linalg.eigh, matrices), strict=True)
        diagonals = [jnp.diag(values) for values in eigenvalues]
        k = self._blockwise(diagonals, jnp.ones_like(target[:, :1]))
        v = self._blockwise([vectors.T for vectors in eigenvectors], target)
        offset = jnp.maximum(threshold, 1e-10) * k
        norm = jnp.zeros_like(self._group_sum(v))
        for _ in range(_NEWTON_STEPS):  # 1 / sqrt(total) is concave and almost linear in N.
            terms = k * (v / (norm + offset)) ** 2
            total = self._group_sum(terms)
            slope = self._group_sum(terms / (norm + offset))
            norm += jnp.where(total > 1, (jnp.sqrt(total) - 1) * (total / (slope + 1e-30)), 0)
        return self._blockwise(eigenvectors, v * norm / (norm + offset))
