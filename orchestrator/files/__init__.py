"""Files of models and data sets, in a folder, in a bucket or on the Hugging Face hub."""
