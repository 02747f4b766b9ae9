"""The run's SQLite file: its schema, migrations, lock, reads and writes."""
