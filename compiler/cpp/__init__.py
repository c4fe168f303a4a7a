"""The C++ target. Its choices are made when the graph compiles, from the size hints."""
