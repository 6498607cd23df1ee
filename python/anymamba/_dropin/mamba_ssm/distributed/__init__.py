"""Not implemented. Copies of upstream's layers import these names even when they never use them."""
