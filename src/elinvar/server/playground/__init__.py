"""A page for trying the served model. It is a client of the OpenAI routes like any other."""
