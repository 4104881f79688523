"""`qlora export`: a GGUF file made by llama.cpp's own tools, and judged through its server."""
