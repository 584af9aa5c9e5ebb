"""`orch eval` compares a trained model with its base. A machine answers the prompts, and this computer scores them."""
