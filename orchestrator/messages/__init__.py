"""What users are told: errors, notices, and numbers written for people."""
