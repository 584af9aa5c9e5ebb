"""Turns trained weights into a model folder, and checks that the folder behaves like the trained model."""
