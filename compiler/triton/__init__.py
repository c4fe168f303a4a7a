"""The Triton target. Its choices are made at launch, for the real sizes."""
