"""What trainers do to a running engine: pausing it, freeing its memory, replacing its weights."""
