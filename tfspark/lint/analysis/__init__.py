"""What the rules know about a graph: batch axes, origins, losses and failing sizes."""
