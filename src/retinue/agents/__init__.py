"""Agents: the turn loop, and the small pieces that plug into it.

Start with `turn`. A send is checked in `sends`, and `base` opens a turn for it. `loop` then takes
that turn through each `step` and its `calls`, and all that they change is one of the `records`.
"""
