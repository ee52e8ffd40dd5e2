"""Readers of images with class labels, behind `ImageData`."""
