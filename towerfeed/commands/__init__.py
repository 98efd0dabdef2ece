"""The subcommands of `towerfeed`."""
