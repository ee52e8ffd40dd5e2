"""Did it help? A base and its variants, on the same seeds."""
