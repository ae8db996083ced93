"""Real agent hosts on the blog, offline, with the test in the model's place."""
