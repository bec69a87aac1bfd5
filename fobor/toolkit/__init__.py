"""Prompts, losses, methods, the trainer and the model file."""
