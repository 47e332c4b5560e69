"""Users' datasets and files, from their arrival on. `service.ingest` reads their content."""
