"""Row rules, and the rows and fields that one caller can use."""
