"""The studies of particular papers. No generic module imports them."""
