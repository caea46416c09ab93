"""The protocol of Google's JetStream."""
