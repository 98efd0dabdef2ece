"""The steps for photos: torchvision's, planned for a whole step and run in native code."""
