"""What can be rented, and at what price."""
