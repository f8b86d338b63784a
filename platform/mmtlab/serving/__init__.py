"""HTTP services: translation, and metrics for Prometheus."""
