"""What a user does with stored runs: read, export and clean up."""
