"""One model on one device: scheduler, KV blocks and the step loop."""
