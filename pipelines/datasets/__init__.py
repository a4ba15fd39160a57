"""Input files and models: reading, validation, chat rendering, tokenization and annotation."""
