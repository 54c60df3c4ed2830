"""Functions that are traced once and called many times: `jit`, graphs and custom operations."""
