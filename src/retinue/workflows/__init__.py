"""Workflows: plain functions whose actions are on record, so that each runs at most once.

A `Workflow` is an agent whose turn is driven by a function in place of a model. So its mailbox,
journal, children, budgets and parking are those of any agent. Start with `run`, which has the rules
that all actions share. `calls`, `waits` and `maps` have the five kinds, and `flow` is their face.
"""
