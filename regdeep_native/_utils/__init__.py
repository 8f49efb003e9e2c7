"""What every package may import: checks, rows and chunks, ranks, stored formats, module walks."""
