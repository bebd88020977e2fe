"""What runs inside a step: compiled modules and steps, their graphs, and the policy for their failures."""
