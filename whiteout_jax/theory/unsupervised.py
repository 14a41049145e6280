"""What small noise adds to the losses of an RBM and an auto-encoder (Eqns 29 and 31, corrected)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from whiteout_jax.nn.autoencoder import AutoEncoder
from whiteout_jax.nn.compiled import call_compiled
from whiteout_jax.nn.rbm import RBM
from whiteout_jax.noise.base import require_gaussian, widen
from whiteout_jax.theory.moments import derivatives

_MOST_ENUMERATED = 20


def rbm_penalty(rbm: RBM, x: ArrayLike, samples: ArrayLike | None = None) -> Array:
    """How much small noise raises an RBM's mean negative log-likelihood (Eqn 29, corrected).

        additive:        R = ½ mean_x Σ_k s_k² [m_k (1 - m_k) - p_k (1 - p_k)]
        multiplicative:  R = ½ mean_x Σ_jk phi_jk [Var(x_j h_k) - x_j p_k (1 - p_k)]

    Here p_k is P(h_k = 1 | x), and m_k is its mean under the model. The variance is also taken
    under the model. R can be negative.

    Args:
        rbm: The machine, with its noise.
        x: Binary data, rows x visible units.
        samples: Visible rows drawn from the model, such as `rbm.chains[...]`. Without them all
            rows are enumerated, which allows at most 20 visible units.

    Returns:
        The scalar R.

    Examples:
        >>> import whiteout_jax as wj
        >>> from flax import nnx
        >>> rbm = RBM(4, 2, noise=wj.Whiteout(0.02), rngs=nnx.Rngs(0))
        >>> bool(abs(rbm_penalty(rbm, jnp.eye(4))) < 1e-6)  # New weights are near zero.
        True
    """
    if samples is not None:
        samples = jnp.asarray(samples)
    return call_compiled(_rbm_penalty, rbm, jnp.asarray(x), samples)


def _all_binary_rows(width: int) -> Array:
    if width > _MOST_ENUMERATED:
        raise ValueError(f"{width} visible units are too many to enumerate. Pass `samples`.")
    return (jnp.arange(2**width)[:, None] >> jnp.arange(width)) & 1


def _rbm_penalty(rbm: RBM, x: Array, samples: Array | None) -> Array:
    x = widen(x)
    if samples is None:
        states = widen(_all_binary_rows(x.shape[1]))
        probability = jax.nn.softmax(-rbm.energy.free_energy(states))
    else:
        states = widen(samples)
        probability = jnp.full(len(states), 1 / len(states))
    joint = probability[:, None] * rbm(states)  # States x hidden units: P(x, h_k = 1).
    p = rbm(x)
    if rbm.noise.multiplicative:
        model_mean = states.T @ joint
        data_variance = x.T @ (p * (1 - p)) / len(x)
    else:
        model_mean = joint.sum(0)
        data_variance = (p * (1 - p)).mean(0)
    model_variance = model_mean * (1 - model_mean)
    return (rbm.noise.phi(rbm.energy.kernel) * (model_variance - data_variance)).sum() / 2


def autoencoder_penalty(model: AutoEncoder, x: ArrayLike) -> Array:
    """How much small noise raises an auto-encoder's squared error (Eqn 31, corrected).

        R = Σ_ij s_ij² [g'(u_ij)² + g''(u_ij) (g(u_ij) - x_ij)]

    Here u_ij is the pre-activation of the output j in the row i, s_ij² is the variance that the
    decoder's noise gives it, and g is the output activation. The encoder's noise adds the same
    expansion, carried back to the hidden layer.

    Args:
        model: The auto-encoder, with a `GaussianNoise` on either layer or on both.
        x: The data, rows x inputs.

    Returns:
        The scalar R, summed over the rows and the outputs.

    Examples:
        >>> import whiteout_jax as wj
        >>> from flax import nnx
        >>> model = AutoEncoder(4, 2, hidden_noise=wj.Whiteout(0.02), rngs=nnx.Rngs(0))
        >>> bool(autoencoder_penalty(model, jnp.eye(4)) > 0)
        True
    """
    return call_compiled(_autoencoder_penalty, model, jnp.asarray(x))


def _autoencoder_penalty(model: AutoEncoder, x: Array) -> Array:
    x = widen(x)
    encoder, decoder = model.encoder[...], model.decoder_kernel
    # f is the hidden activation and g the output's. The digits count their derivatives.
    code, f1, f2 = derivatives(model.activation, x @ encoder + model.hidden_bias[...])
    out, g1, g2 = derivatives(model.output_activation, code @ decoder + model.output_bias[...])
    residual = out - x

    # Half the second derivative of the squared error, in each pre-activation.
    output_curvature = g1 * g1 + g2 * residual
    through_outputs = f1 * f1 * (output_curvature @ (decoder**2).T)
    hidden_curvature = through_outputs + f2 * ((g1 * residual) @ decoder.T)

    layers = (
        (model.input_hook.noise, x, encoder, hidden_curvature),
        (model.hidden_hook.noise, code, decoder, output_curvature),
    )
    total = jnp.zeros(())
    for noise, inputs, kernel, curvature in layers:
        if noise is not None:
            gaussian = require_gaussian(noise, "The auto-encoder's penalty")
            total += (gaussian.variance(inputs, kernel) * curvature).sum()
    return total
