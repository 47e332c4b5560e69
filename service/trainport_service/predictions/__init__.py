"""The two ends of a prediction: the rows that come in, and the reply that goes out."""
