"""Forms: a call fills in a page's form, and posts it as its user would."""
