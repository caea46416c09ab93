"""NumPy's types for unquantized tensors, by the names that safetensors and GGUF share."""

from typing import Any

import ml_dtypes
import numpy as np

DTYPES: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "U8": np.uint8}
