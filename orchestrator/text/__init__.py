"""Text from files that people saved, and text for terminals."""
