"""The records that a store holds for a run, as frozen values, and the keys under which they are stored."""
