"""`TranslationSystem`, and its adapters for bundles, Hugging Face and phrase-based models."""
