"""A process that keeps models warm: one model, or the adapters of one base model."""
