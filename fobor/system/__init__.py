"""What any program needs of its machine: a cache, locks, signals, progress and threads."""
