"""Code shared by several analyses: row selection, examples, grouping and result tables."""
