"""How ranks come to life and are sure to die: the fork server and its keepers."""
