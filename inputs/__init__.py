"""The engine: order, recipes, feeds and the record store. It names no data set."""
