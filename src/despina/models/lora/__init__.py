"""LoRA adapters: reading them, and applying them on the device."""
