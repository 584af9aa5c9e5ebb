"""The worker runs one attempt on one node, and reports on it through the store. It never imports torch."""
