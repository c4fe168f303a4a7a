"""The C++ that generated kernels include. It includes nothing from outside this folder."""
