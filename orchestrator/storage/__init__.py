"""The store holds everything about runs. It is an S3 bucket or a folder, behind the interface in base.py."""
