"""Each kind of thing that an app can offer, built into an operation."""
