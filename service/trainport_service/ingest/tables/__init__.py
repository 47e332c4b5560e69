"""What all table formats share: from cells of text to typed columns in Parquet."""
