"""What a data_dir holds."""
