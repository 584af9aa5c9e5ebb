"""`orch report`: a run or a sweep as one HTML page that needs no network."""
