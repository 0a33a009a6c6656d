"""The operations in SQL, for every store that keeps its data in tables.

`ops.py` says what each operation must do, and this package does it, in the SQL that SQLite and
PostgreSQL have in common. All that it knows of a database is `tables.Transaction`. A store begins
one, gives it to `batch.run_batch`, commits, and only then passes on the notices. Connections, the
clock and the delivery of notices are the store's.

`schema.sql` says what the rows mean, and `tables.py` how they are read, locked and written.
"""
