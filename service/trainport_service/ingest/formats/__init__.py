"""One module for each format. `service.ingest.pipeline` lists them and says what they offer."""
