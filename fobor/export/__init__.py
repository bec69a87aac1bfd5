"""From a model to a bundle: ONNX, quantising, fitting, composing and the parity check."""
