"""Functions that models can call. Nothing here knows of models or agents."""
