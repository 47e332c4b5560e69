"""Users' datasets and files, from their arrival on. `ingest` reads their content."""
