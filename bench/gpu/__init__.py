"""The GPU benchmarks. `python -m bench.gpu --help` says what they measure."""
