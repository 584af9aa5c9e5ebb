"""The commands of `orch`: their options, their questions and their output. The work is done in other packages."""
