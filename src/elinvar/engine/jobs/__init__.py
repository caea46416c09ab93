"""What a request does with its logits: sampling, scoring or beam search."""
