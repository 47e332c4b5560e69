"""The way to the database. `store` is the one door for every read and write."""
