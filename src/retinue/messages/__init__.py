"""Pure data: what agents say, spend and report. Nothing here does I/O.

Plain data cannot form a cycle, so the numerous Structs have `gc=False`. The collector then never
walks them, which matters with thousands of conversations in memory.
"""
