"""Turn trained weights into a folder that behaves like the trained model where users load it."""
