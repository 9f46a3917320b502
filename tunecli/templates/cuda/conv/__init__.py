"""What the templates for a layer share, and those that are no single product."""
