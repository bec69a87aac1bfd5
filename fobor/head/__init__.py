"""The head, which turns an encoder's features into a score. It needs no torch, and imports no other part of fobor.

Its arithmetic is written once, against `ops.Ops`. That runs on numpy for fitting, on torch in the PyTorch engine, and
on `tracing.Tracer`, which writes it down as an ONNX graph.
"""
