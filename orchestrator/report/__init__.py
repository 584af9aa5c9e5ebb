"""`orch report` shows a run, a sweep or a comparison of runs as one HTML page that needs no network."""
