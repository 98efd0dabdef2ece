"""Converting and downloading."""
