"""What a plan says beside its ranking: warnings, its arithmetic, and the changes that would make a job fit."""
