"""The text that users read: errors, notices, and formatted numbers."""
