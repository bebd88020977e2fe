"""CausalLM: attention over packed rows, the loss, LoRA, generation and scoring, export."""
