"""The verifier service: hosts the target model, and decides every token."""
