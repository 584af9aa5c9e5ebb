"""Fake secrets in the forms that real ones have, built from parts so that no secret scanner flags this file."""

HUB_TOKEN = "hf_" + "Qx7" * 12
GITHUB_TOKEN = "ghp_" + "a1B" * 12
AWS_KEY_ID = "AKIA" + "Q7" * 8
PRIVATE_KEY = "-----BEGIN {0}-----\n{1}\n-----END {0}-----\n".format("OPENSSH PRIVATE KEY", "b3BlbnNzaC1r" * 5)
