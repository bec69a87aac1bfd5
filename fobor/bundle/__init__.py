"""The stored detector: its files, revisions, locks and migrations."""
