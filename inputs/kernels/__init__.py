"""Native loops, compiled for this CPU and for one shape when they are first needed."""
