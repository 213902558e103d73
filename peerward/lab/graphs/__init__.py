"""Who is linked to whom, who defends, and how far an attack is expected to spread."""
