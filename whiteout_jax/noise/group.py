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
    rows = value if isinstance(value, list | tuple | np.ndarray | Array) else [None]
    return all(np.ndim(row) == 1 for row in rows)  # type: ignore[arg-type]


class GroupLasso(GaussianNoise):
    """Each weight of a group g adds σ² sqrt(w_g' K_g w_g) / p_g, where p_g counts its weights.

    Attributes:
        sigma2: Strength.
        groups: A label for each position along `axis`. By default each is its own group.
        K: A positive-definite matrix for each group, in the order of the sorted labels.
        whole: If true, a group spans all other axes, so that whole inputs are removed. If false,
            each receiving unit has its own groups, as in the paper.
        axis: The axis of the kernel that is grouped, or several taken as one. By default the
            inputs, which in a Flax kernel are the last axis but one.
        eps: As for `Whiteout`.
        gamma: In [1, 2). The norm is raised to the power 2 - γ. Above 1, that spares the groups
            that matter and removes more of the others.
        relative: Measures each group's norm against the layer's typical one, as for `Whiteout`.
            A network can then no longer outgrow the noise of its first layer.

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
        return name == "groups" and all(np.ndim(a) == 0 and a is not None for a in value)

    def _validate_matrices(self, matrices: Sequence[Array]) -> None:
        if self.groups is None:
            raise ValueError("K needs `groups`.")
        expected = [(size, size) for size in np.bincount(self.groups).tolist()]
        if (shapes := [k.shape for k in matrices]) != expected:
            raise ValueError(f"K must hold matrices of shapes {expected}, not {shapes}.")
        for group, matrix in enumerate(matrices):
            try:
                known = np.asarray(matrix)
            except jax.errors.TracerArrayConversionError:
                continue
            if not np.allclose(known, known.T, atol=1e-6) or np.linalg.eigvalsh(known)[0] <= 0:
                raise ValueError(f"K[{group}] must be symmetric and positive definite.")

    def _order(self, ndim: int) -> list[int]:
        """The kernel's axes, with the grouped ones first."""
        chosen = max(ndim - 2, 0) if self.axis is None else self.axis
        first = list(np.lib.array_utils.normalize_axis_tuple(chosen, ndim, "axis"))
        return first + [axis for axis in range(ndim) if axis not in first]

    def _to_rows(self, w: Array) -> Array:
        """The grouped axes become the first. The others become one, unless any may be sharded."""
        moved, grouped = w.transpose(self._order(w.ndim)), np.size(self.axis or 0)
        rows = math.prod(moved.shape[:grouped])
        if self.groups is not None and len(self.groups) != rows:
            raise ValueError(f"groups has {len(self.groups)} labels for {rows} rows of weights.")
        if meshes.may_be_sharded(w) and w.ndim > grouped:
            return moved.reshape(rows, *moved.shape[grouped:])
        return moved.reshape(rows, -1)

    def _from_rows(self, rows: Array, like: Array) -> Array:
        order = self._order(like.ndim)
        moved = [like.shape[axis] for axis in order]
        others = moved[np.size(self.axis or 0) :] if rows.ndim > 2 else [like.size // len(rows)]
        return (
            jnp.broadcast_to(rows, (len(rows), *others)).reshape(moved).transpose(np.argsort(order))
        )

    def _group_sum(self, rows: Array) -> Array:
        """Each entry becomes the sum over its group."""
        if self.whole:
            rows = rows.sum(range(1, rows.ndim), keepdims=True)
        if self.groups is None:
            return rows
        codes = np.asarray(self.groups)
        return jax.ops.segment_sum(rows, codes, int(codes.max()) + 1)[codes]

    def _group_size(self, rows: Array) -> np.ndarray:
        size = np.asarray(math.prod(rows.shape[1:]) if self.whole else 1)
        if self.groups is not None:
            members = np.bincount(self.groups)[np.array(self.groups)]
            size = size * np.expand_dims(members, tuple(range(1, rows.ndim)))
        return size.astype(rows.dtype)

    def _blockwise(self, matrices: Sequence[Array], rows: Array) -> Array:
        """Multiplies the rows of each group by that group's matrix."""
        members = [np.flatnonzero(np.equal(self.groups, g)) for g in range(len(matrices))]  # type: ignore[arg-type]
        pairs = zip(matrices, members, strict=True)
        blocks = [jnp.tensordot(matrix, rows[index], 1) for matrix, index in pairs]
        return jnp.concatenate(blocks)[np.argsort(np.concatenate(members))]

    def _norms(self, rows: Array) -> Array:
        weighted = rows if self.K is None else self._blockwise(self.K, rows)
        return safe_sqrt(self._group_sum(rows * weighted))

    def phi(self, w: Array) -> Array:
        rows = self._to_rows(w)
        norm, strength = self._norms(rows), self.sigma2 / self._group_size(rows)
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
        before = self._norms(rows)
        if self.relative:
            size = self._group_size(rows)
            strength = size * relative_strength(strength / size, before, self.gamma)
        pull = step * strength * power_slope(before, self.gamma)
        if self.K is not None:
            return self._from_rows(self._shrink_in_metric(self.K, target, pull), w)
        norm = safe_sqrt(self._group_sum(target * target))
        return self._from_rows(jnp.where(norm <= pull, 0, target * (1 - pull / (norm + 1e-30))), w)

    def _shrink_in_metric(self, matrices: Sequence[Array], target: Array, pull: Array) -> Array:
        """Solves for the group's new norm N in K's eigenbasis, where w = v N / (N + pull k)."""
        values, vectors = zip(*map(jnp.linalg.eigh, matrices), strict=True)
        k = self._blockwise([jnp.diag(v) for v in values], jnp.ones_like(target[:, :1]))
        v = self._blockwise([q.T for q in vectors], target)
        offset = jnp.maximum(pull, 1e-10) * k
        norm = jnp.zeros_like(self._group_sum(v))
        for _ in range(_NEWTON_STEPS):  # 1 / sqrt(total) is concave and almost linear in N.
            terms = k * (v / (norm + offset)) ** 2
            total, slope = self._group_sum(terms), self._group_sum(terms / (norm + offset))
            norm += jnp.where(total > 1, (jnp.sqrt(total) - 1) * (total / (slope + 1e-30)), 0)
        return self._blockwise(vectors, v * norm / (norm + offset))
