"""The package indexes that a project, uv and pip are configured with."""
