"""Cross-validation, transfer between datasets, and the selection of a layer."""
