"""What the sandbox's fork server does once, so that a new process can read a request at once."""


def warm_up() -> None:
    """Imports every protocol's readers, and builds the validators of their bodies."""
    from elinvar.server.preparation import outline  # noqa: F401
    from elinvar.server.preparation.parsing import Body
    from elinvar.server.protocols.anthropic import bodies as anthropic  # noqa: F401
    from elinvar.server.protocols.jetstream import reading as jetstream  # noqa: F401
    from elinvar.server.protocols.ollama import reading as ollama  # noqa: F401
    from elinvar.server.protocols.openai import reading as openai  # noqa: F401
    from elinvar.server.protocols.openai.responses import body as responses  # noqa: F401
    from elinvar.server.protocols.pooling import reading as pooling  # noqa: F401
    from elinvar.server.protocols.tgi import reading as tgi  # noqa: F401
    from elinvar.server.protocols.training import reading as training  # noqa: F401
    from elinvar.server.protocols.triton import read_grpc, read_http  # noqa: F401

    kinds: list[type[Body]] = [Body]
    while kinds:
        kind = kinds.pop()
        kind.model_rebuild()
        kinds += kind.__subclasses__()
