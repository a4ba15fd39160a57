"""Rule-based annotation of the variables, operators and numbers in a problem's prompts and completions."""
