"""The pydantic models of all settings. Each field's docstring is its help text in the CLI and the reference."""
