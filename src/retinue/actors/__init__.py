"""Actors, their mailboxes and their supervision. Nothing here knows of models."""
