"""NumPy's types for stored tensors, by the names that safetensors and GGUF share."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8}

QUANTIZED_DTYPES: dict[str, Any] = {"I8": np.int8, "I32": np.int32, "I64": np.int64, "F8_E4M3": np.uint8}
"""Of tensors that mean something only together with their scales."""
