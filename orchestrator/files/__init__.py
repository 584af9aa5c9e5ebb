"""The files of models and data sets, read through one interface from a folder, a bucket or the Hugging Face hub."""
