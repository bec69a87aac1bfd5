"""Generated photos of made-up classes, for timing and for tests. They need no torch."""

from fobor.analysis.samples import class_photo as class_photo
