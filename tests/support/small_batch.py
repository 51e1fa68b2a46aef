"""The batch on which every loss has a known value."""

X = [[3, 1, 0], [2, 2, 1], [1, 2, 2], [0, 3, 1], [-1, 1, 2], [3, 0, 2]]
LABELS = [0, 0, 1, 1, 2, 2]
WEIGHTS = [[2, 1, 0], [0, 1, 1], [-1, 0, 1], [1, -1, 1]]
