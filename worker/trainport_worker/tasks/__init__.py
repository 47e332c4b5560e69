"""What is learnt from rows: the loss, the metrics and the predictions."""
