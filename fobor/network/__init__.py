"""The encoder and the head as torch modules. They need no open_clip, so that the PyTorch engine does not."""
