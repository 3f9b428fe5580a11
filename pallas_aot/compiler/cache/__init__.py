"""The build cache, and the file system dependencies that invalidate its entries."""
