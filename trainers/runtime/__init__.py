"""The worker and its training processes on a node share these modules."""
