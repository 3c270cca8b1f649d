"""Reading weather files as people have them."""
