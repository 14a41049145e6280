"""The results of the paper and of the jitter section, as functions of a model and its noise."""

from whiteout_jax.theory.convergence import five_losses, tail_bound, vanishing
from whiteout_jax.theory.moments import activation_moments, gaussian_cdf
from whiteout_jax.theory.penalties import glm_penalty
from whiteout_jax.theory.response import expected_response, output_moments, shrunken
from whiteout_jax.theory.sensitivity import sensitivity
from whiteout_jax.theory.unsupervised import autoencoder_penalty, rbm_penalty

__all__ = [
    "activation_moments",
    "autoencoder_penalty",
    "expected_response",
    "five_losses",
    "gaussian_cdf",
    "glm_penalty",
    "output_moments",
    "rbm_penalty",
    "sensitivity",
    "shrunken",
    "tail_bound",
    "vanishing",
]
