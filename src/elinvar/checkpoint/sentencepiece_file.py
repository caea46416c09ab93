"""Reads a SentencePiece model. The library's own classes for that work only with the newest protobuf."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

UNIGRAM = 1
BPE = 2

# The fields that are needed, each with its number, its type and its default.
_MESSAGES = {
    "Piece": {"text": (1, "string", ""), "score": (2, "float", ""), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", ""),
        "bos_id": (41, "int32", "1"),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
    "Model": {"pieces": (1, "Piece", ""), "trainer": (2, "Trainer", ""), "normalizer": (3, "Normalizer", "")},
}


def parse_model(data: bytes) -> Any:
    """Parses the bytes of a tokenizer.model into a protobuf message."""
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece")
    labels = descriptor_pb2.FieldDescriptorProto
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for name, (number, kind, default) in fields.items():
            described.field.add(
                name=name,
                number=number,
                label=labels.LABEL_REPEATED if name == "pieces" else labels.LABEL_OPTIONAL,
                type="TYPE_MESSAGE" if kind in _MESSAGES else f"TYPE_{kind.upper()}",
                type_name=f".{kind}" if kind in _MESSAGES else None,
                default_value=default or None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model")).FromString(data)
