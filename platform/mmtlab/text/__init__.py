"""Languages, normalisation, subwords and English parsing."""
