"""What a user can set, from the command line, a YAML file or Python."""
