"""ONNX's operators, as rows over `tw` operations. Importing this fills the table."""

from tilework.onnx.operators import movement as movement
