"""Planning: what a recipe needs, which machines it fits, and what finishing it on each would cost."""
