"""Makes a GGUF file with llama.cpp's own programs, and checks it by running it in llama.cpp."""
