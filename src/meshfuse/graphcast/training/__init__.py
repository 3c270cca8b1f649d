"""Training and fine-tuning, as `meshfuse graphcast train` does it."""
