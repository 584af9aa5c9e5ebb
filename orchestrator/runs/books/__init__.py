"""A run's books: who may write them, the events that they hold, and the status and bill that follow."""
