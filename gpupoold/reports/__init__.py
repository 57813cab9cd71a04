"""What lending would give and what it gave, as text, JSON or one HTML file."""
