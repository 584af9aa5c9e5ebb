"""What a plan says beside its ranking: warnings, its arithmetic, and what would fit."""
