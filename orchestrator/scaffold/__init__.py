"""`orch init` writes a first recipe, and the JSON Schema with which editors check it."""
