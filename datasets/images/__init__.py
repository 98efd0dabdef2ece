"""Folders of images, and Caffe's databases."""
