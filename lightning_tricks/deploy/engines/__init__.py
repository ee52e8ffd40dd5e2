"""What can run a frozen network faster than torch's own kernels, each in a file of its own."""
