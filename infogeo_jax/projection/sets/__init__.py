"""The sets to project onto, one kind per file. Each builds and solves its own problem."""
