"""The worker's own process: it syncs, launches and reports, and never imports torch."""
