"""Reading records from files and data sets, and selecting splits of them."""
