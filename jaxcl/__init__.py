"""A fast continual-learning engine on JAX."""
