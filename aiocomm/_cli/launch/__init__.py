"""The machinery of `aiocomm run`."""
