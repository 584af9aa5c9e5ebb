"""Did it get better? Prompts go to a machine, answers come back, and they are scored here."""
