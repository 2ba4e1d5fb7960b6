"""What the commands need besides mathematics: flags, clusters, files and memory."""
