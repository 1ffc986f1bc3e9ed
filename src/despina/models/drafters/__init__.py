"""Small models that guess a target model's next tokens, for speculative decoding."""
