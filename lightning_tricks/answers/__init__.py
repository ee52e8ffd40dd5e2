"""What a trained model answers with, and the files of its answers. None of it needs Lightning."""
