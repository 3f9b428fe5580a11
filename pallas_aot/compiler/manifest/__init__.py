"""The manifest front end: YAML parsing, schema validation, matrix expansion and diagnostics."""
