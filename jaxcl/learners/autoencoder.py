"""A small variational autoencoder on flat rows of any scale."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcl.losses import masked_mean
from jaxcl.models.mlp import DenseLayers


class Autoencoder(nnx.Module):
    """Kingma and Welling 2014, with a Gaussian decoder of the best-fitting variance (Rybkin et al. 2021)."""

    def __init__(self, features: int, hidden: tuple[int, ...], latent: int, rngs: nnx.Rngs) -> None:
        self.latent = latent
        self.encoder = DenseLayers([features, *hidden, 2 * latent], rngs, "fan_in")
        self.decoder = DenseLayers([latent, *reversed(hidden), features], rngs, "fan_in")

    def sample(self, rows: int, key: Array) -> Array:
        return self.decoder(jax.random.normal(key, (rows, self.latent), jnp.float32))

    def loss(self, x: Array, weight: Array, key: Array) -> Array:
        """Minus the evidence lower bound of a row, less a constant, as a weighted mean."""
        mean, raw = jnp.split(self.encoder(x), 2, -1)
        deviation = jax.nn.softplus(raw) + 1e-6
        decoded = self.decoder(mean + deviation * jax.random.normal(key, mean.shape, mean.dtype))
        variance = masked_mean(jnp.square(decoded - x).mean(-1), weight)
        divergence = (jnp.square(mean) + jnp.square(deviation) - 1).sum(-1) / 2 - jnp.log(deviation).sum(-1)
        return x.shape[1] / 2 * jnp.log(variance + 1e-12) + masked_mean(divergence, weight)
