"""The IR, fusion, scheduling and the printers. Nothing here knows PyTorch."""
