"""A Producer's arrays, as each framework takes them."""
