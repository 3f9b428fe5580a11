"""The patches of JAX, and all uses of its private modules."""
