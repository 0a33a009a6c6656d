"""A store in one schema of a PostgreSQL database.

The operations and most tables are in `sql`, which SQLite shares. Start with `store.py`.
"""
