"""Backups. A backup is a folder, the same for every kind of database:

backup.json       what it holds, with checksums. It is written last, so it marks a whole backup.
tables/NAME.gz    a line of JSON with the columns' names, and then one for each row
files/ID          the stored files
"""
