"""Put first on a script's PYTHONPATH, so it holds nothing but `sitecustomize`."""
