"""Pure data: what agents say, spend and report. Nothing here does I/O."""
