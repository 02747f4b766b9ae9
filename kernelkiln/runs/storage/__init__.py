"""Keeps a run in one SQLite file: its schema, migrations, lock, reads and writes."""
