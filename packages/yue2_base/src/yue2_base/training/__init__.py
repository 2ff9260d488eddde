"""What all trainers share. Nothing is imported here, so that a command can offer `train` without loading torch."""
