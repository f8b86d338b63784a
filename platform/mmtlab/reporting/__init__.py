"""HTML reports, charts and tables, built from stored results."""
