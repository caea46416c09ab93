"""Turns JSON schemas and custom tools' grammars into Lark, for an answer or for any format of calls.

schema -> places -> branches -> values -> Lark

llguidance's own compiler of schemas writes only JSON, reads numbers as floats, and lets some invalid
outputs through. Where it is right, these grammars allow the same texts. They run in a sandbox process.
"""
