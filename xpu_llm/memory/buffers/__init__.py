"""The parts of the buffer table, by what they are for."""
