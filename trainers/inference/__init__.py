"""Runs a trained model to get answers: its chat format for servers, and the engines that generate."""
