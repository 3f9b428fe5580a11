"""The static analysis of a decoded payload for `pallas-aot inspect`. It needs NumPy, and neither JAX nor inputs."""
