"""The one trainer of all networks: what it minimises, its recipe, its loop and its steppers."""
