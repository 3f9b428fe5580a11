"""Dispatch from a call's arguments to a signature and its executable, including the call cache and the guards."""
