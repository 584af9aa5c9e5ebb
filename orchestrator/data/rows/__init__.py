"""What a row means, in the spellings of the common trainers and whatever program saved it."""
