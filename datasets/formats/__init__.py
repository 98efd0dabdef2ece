"""Files that hold whole arrays: the four data sets' raw files, and NNEF tensors."""
