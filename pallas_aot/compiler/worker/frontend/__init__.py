"""Imports the user's function, binds a signature to it, and traces it."""
