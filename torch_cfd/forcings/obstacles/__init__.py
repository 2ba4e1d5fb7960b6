"""Obstacles, walls and sponges, by volume penalisation."""
