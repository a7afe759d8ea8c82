"""Export of an MLX model to ONNX. Importing this package needs the `onnx` extra."""

from fedmlx.export.onnx.export import to_onnx

__all__ = ["to_onnx"]
