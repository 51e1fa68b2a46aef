"""Other libraries' classes, with their arguments and numbers, on fastloss's losses."""

NO_LABEL = -(2**63)  # as `ignore_index`: those libraries ignore no row, so -100 is a label like any other
