"""Judging and understanding a bundle: eval, reports, explanations, speed and what can run it."""
