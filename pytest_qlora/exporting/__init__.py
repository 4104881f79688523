"""`qlora export`: a GGUF file made by llama.cpp's own tools, and judged through the server that will run it."""
