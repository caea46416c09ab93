"""Connections on every port, with their deadlines and their cap."""
