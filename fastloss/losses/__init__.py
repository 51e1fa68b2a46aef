"""The public functions. Each checks its arguments, picks its formulas and calls an operator."""
