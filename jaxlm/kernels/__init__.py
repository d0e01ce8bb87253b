"""Array functions with no layer in them."""
