"""What drives a flow: sources, body forces and stirring."""
