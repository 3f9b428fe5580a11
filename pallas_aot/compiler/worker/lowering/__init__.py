"""The passes from a traced function to a stored module. `passes.py` lists them, and `pipeline.py` is the driver."""
