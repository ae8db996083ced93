"""The filter grammar that ``where`` and rules share, and its SQL."""
