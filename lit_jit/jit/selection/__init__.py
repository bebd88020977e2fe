"""Which modules and steps are compiled: the selectors, and how "@auto" widens them."""
