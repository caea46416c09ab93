// Turns a checkpoint's rows into panels (formats.h), and reads a row back for embedding tables.

// Group `index` of a source row, as floats. Sources are not padded, so the last group is copied.
inline void read_source_group(const void* row, WeightFormat source, int index, int inputs, Group& group) {
  const size_t item = source == WeightFormat::f32 ? 4 : 2;
  const int count = row ? lesser(kGroup, inputs - index * kGroup) : 0;
  const uint8_t* from = row ? static_cast<const uint8_t*>(row) + index * kGroup * item : nullptr;
  alignas(64) uint8_t padded[kGroup * 4];
  if (count < kGroup) {
    __builtin_memset(padded, 0, sizeof padded);
    if (count) __builtin_memcpy(padded, from, count * item);
    from = padded;
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  for (int i = 0; i < kGroupVectors; ++i) {
    group[i] = source == WeightFormat::f32   ? load(from + i * sizeof(Floats))
               : source == WeightFormat::f16 ? load_f16(halves + i * kWidth)
                                             : load_bf16(halves + i * kWidth);
  }
}

// Training shrinks the weights of inputs that are usually large, and those are the weights whose
// errors cost most. Dividing out each input's typical weight gives them a fair share of 4 bits.
inline void measure_inputs(const SourceRows& source, int count, int index, float* scales) {
  Group squares = {}, group;
  for (int row = 0; row < count; ++row) {
    read_source_group(source.rows[row], source.format, index, source.inputs, group);
    for (int i = 0; i < kGroupVectors; ++i) squares[i] = fused(group[i], group[i], squares[i]);
  }
  __builtin_memcpy(scales, squares, sizeof squares);
  for (int k = 0; k < kGroup; ++k) scales[k] = __builtin_sqrtf(scales[k] / count) + 0x1p-40f;
}

inline void read_rotated_group(const SourceRows& source, int row, int index, const float* balance,
                               Group& group) {
  read_source_group(source.rows[row], source.format, index, source.inputs, group);
  for (int i = 0; balance && i < kGroupVectors; ++i) group[i] /= load(balance + index * kGroup + i * kWidth);
  hadamard(group);
  for (Floats& x : group) x *= 1.0f / kGroup;
}

// Float weights keep their bits. `Run` is the neighbouring inputs that stay together.
template <class Run>
void pack_floats(const void* const* rows, size_t row_bytes, size_t panel_size, uint8_t* panel) {
  constexpr size_t kRunsPerLine = kCacheLine / sizeof(Run);
  const size_t runs = panel_size / (kPanel * sizeof(Run));
  for (size_t first = 0; first < runs; first += kRunsPerLine) {
    const size_t at = lesser(first * sizeof(Run), row_bytes);
    for (int output = 0; output < kPanel; ++output) {
      Run line[kRunsPerLine] = {};
      if (const auto* row = static_cast<const uint8_t*>(rows[output])) {
        if (at + sizeof line <= row_bytes) {
          __builtin_memcpy(line, row + at, sizeof line);
        } else {
          __builtin_memcpy(line, row + at, row_bytes - at);
        }
      }
      for (size_t i = 0; i < kRunsPerLine; ++i)
        store(panel + ((first + i) * kPanel + output) * sizeof(Run), line[i]);
    }
  }
}

inline void pack_int8(const SourceRows& source, uint8_t* panel) {
  const int groups = ceil_div(source.inputs, kGroup);
  float scales[kPanel];
  Group group;
  for (int output = 0; output < kPanel; ++output) {
    Int8Range range;
    for (int g = 0; g < groups; ++g) {
      read_rotated_group(source, output, g, nullptr, group);
      for (Floats x : group) range.include(x);
    }
    scales[output] = range.scale();
  }
  for (int g = 0; g < groups; ++g, panel += tile_bytes(WeightFormat::int8)) {
    for (int output = 0; output < kPanel; ++output) {
      read_rotated_group(source, output, g, nullptr, group);
      int8_t bytes[kGroup];
      for (int i = 0; i < kGroupVectors; ++i) {
        store_low_bytes(bytes + i * kWidth, bits_of(round_scaled(group[i], 1.0f / scales[output])) + 128);
      }
      for (int quad = 0; quad < kGroup / 4; ++quad) {
        __builtin_memcpy(panel + (quad * kPanel + output) * 4, bytes + quad * 4, 4);
      }
    }
  }
  __builtin_memcpy(panel, scales, sizeof scales);
}

// `choose(i)` for the positive level nearest to a magnitude, i counting from 8.
template <class Choose> ELINVAR_INLINE auto nearest_level(Floats size, Choose choose) {
  auto chosen = choose(8);
  ELINVAR_UNROLL
  for (int i = 9; i < 16; ++i)
    chosen = size > 0.5f * (kInt4Levels[i - 1] + kInt4Levels[i]) ? choose(i) : chosen;
  return chosen;
}

// The scale with the least squared error, for each lane's 64 weights. Each trial rounds them with
// one scale, then fits the best scale for those levels.
inline Floats fit_int4_scale(const float* weights) {
  constexpr float kTrials[] = {0.88f, 0.96f, 1.04f, 1.14f, 1.26f};
  Floats peak = splat(0x1p-100f), fault = {};
  for (int k = 0; k < kGroup; ++k) {
    peak = larger(peak, magnitude(load(weights + k * kPanel)));
    fault += poison(load(weights + k * kPanel));
  }
  Floats best_scale = peak / 127.0f, best_fit = {};
  for (const float trial : kTrials) {
    const Floats inverse = 127.0f / (peak * trial);
    Floats product = {}, squares = {};
    for (int k = 0; k < kGroup; ++k) {
      const Floats size = magnitude(load(weights + k * kPanel));
      const Floats level = nearest_level(
          size * inverse, [](int i) ELINVAR_LAMBDA { return splat(static_cast<float>(kInt4Levels[i])); });
      product = fused(level, size, product);
      squares = fused(level, level, squares);
    }
    const Floats scale = product / squares, fit = scale * product;
    best_scale = fit > best_fit ? scale : best_scale;
    best_fit = larger(best_fit, fit);
  }
  return from_bits((bits_of(best_scale) + 0x8000) & 0xffff0000) + fault;
}

inline void pack_int4(const SourceRows& source, const float* balance, uint8_t* panel) {
  for (int g = 0; g < ceil_div(source.inputs, kGroup); ++g, panel += tile_bytes(WeightFormat::int4)) {
    alignas(64) float weights[kGroup][kPanel];
    for (int output = 0; output < kPanel; ++output) {
      Group group;
      read_rotated_group(source, output, g, balance, group);
      for (int k = 0; k < kGroup; ++k)
        weights[k][output] = load<float>(reinterpret_cast<uint8_t*>(group) + 4 * k);
    }
    uint32_t scale_bits[kPanel];
    for (int output = 0; output < kPanel; output += kWidth) {
      const Floats scale = fit_int4_scale(&weights[0][output]), inverse = 1.0f / scale;
      store(scale_bits + output, scale);
      for (int word = 0; word < kGroup / 8; ++word) {
        Words nibbles = {};
        for (int i = 0; i < 8; ++i) {
          const Floats x = load(&weights[word * 8 + i][output]);
          const Words index = nearest_level(magnitude(x) * inverse,
                                            [](int level) ELINVAR_LAMBDA { return splat(uint32_t(level)); });
          nibbles |= (x < 0.0f ? 15 - index : index) << (i % 4 * 8 + i / 4 * 4);
        }
        store(panel + (word * kPanel + output) * 4, nibbles);
      }
    }
    for (int output = 0; output < kPanel; ++output) {
      store(panel + scales_at(WeightFormat::int4) + 2 * output,
            static_cast<uint16_t>(scale_bits[output] >> 16));
    }
  }
}

// GGUF's blocks keep their bits. In Q4_0's, the first 16 inputs are the low nibbles.
inline void pack_blocks(const SourceRows& source, uint8_t* panel) {
  constexpr uint8_t kZeros[34] = {};
  constexpr uint32_t kLow = 0x0f0f0f0f;
  const WeightFormat format = source.format;
  for (int index = 0; index < 2 * ceil_div(source.inputs, kGroup); ++index) {
    uint8_t* tile = panel + index / 2 * tile_bytes(format);
    uint8_t* words = tile + index % 2 * scales_at(format) / 2;
    for (int output = 0; output < kPanel; ++output) {
      const auto* row = static_cast<const uint8_t*>(source.rows[output]);
      const uint8_t* block =
          row && index * kHalfGroup < source.inputs ? row + source_bytes(format, index * kHalfGroup) : kZeros;
      const auto quad = [&](int i) { return load<uint32_t>(block + 2 + 4 * i); };
      store(tile + scales_at(format) + (index % 2 * kPanel + output) * 2, load<uint16_t>(block));
      for (int word = 0; word < (has_nibbles(format) ? 4 : 8); ++word) {
        const int first = word % 2 * 2, shift = word / 2 * 4;
        store(words + (word * kPanel + output) * 4,
              has_nibbles(format) ? (quad(first) >> shift & kLow) | (quad(first + 1) >> shift & kLow) << 4
                                  : quad(word) ^ 0x80808080);
      }
    }
  }
}

inline void pack_panel(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
  const size_t size = panel_bytes(matrix.format, source.inputs), count = source.inputs;
  switch (matrix.format) {
    case WeightFormat::f32: return pack_floats<uint32_t>(source.rows, 4 * count, size, panel);
    case WeightFormat::f16: return pack_floats<uint16_t>(source.rows, 2 * count, size, panel);
    case WeightFormat::bf16: return pack_floats<uint32_t>(source.rows, 2 * count, size, panel);
    case WeightFormat::int8: return pack_int8(source, panel);
    case WeightFormat::int4: return pack_int4(source, input_scales(matrix), panel);
    case WeightFormat::q8_0:
    case WeightFormat::q4_0: return pack_blocks(source, panel);
  }
}

// One output's 64 weights in a tile. Rotated ones have yet to be scaled and turned back.
inline void read_column(const uint8_t* tile, WeightFormat format, int output, Group& group) {
  alignas(64) float floats[kGroup];
  alignas(64) uint16_t halves[kGroup];
  for (int k = 0; k < kGroup; ++k) {
    switch (format) {
      case WeightFormat::f32: floats[k] = load<float>(tile + (k * kPanel + output) * 4); break;
      case WeightFormat::f16: halves[k] = load<uint16_t>(tile + (k * kPanel + output) * 2); break;
      case WeightFormat::bf16:
        halves[k] = load<uint16_t>(tile + (k / 2 * kPanel + output) * 4 + k % 2 * 2);
        break;
      case WeightFormat::int8:
      case WeightFormat::q8_0: floats[k] = tile[(k / 4 * kPanel + output) * 4 + k % 4] - 128; break;
      case WeightFormat::int4:
      case WeightFormat::q4_0:
        floats[k] = nibble_level(format, tile[(k / 8 * kPanel + output) * 4 + k % 4] >> (k & 4) & 15);
    }
    if (is_gguf(format))
      halves[k] = load<uint16_t>(tile + scales_at(format) + (k / kHalfGroup * kPanel + output) * 2);
  }
  for (int i = 0; i < kGroupVectors; ++i) {
    group[i] = format == WeightFormat::f16    ? load_f16(halves + i * kWidth)
               : format == WeightFormat::bf16 ? load_bf16(halves + i * kWidth)
                                              : load(floats + i * kWidth);
    if (is_gguf(format)) group[i] *= load_f16(halves + i * kWidth);
  }
}

inline void read_row(const MatrixView& matrix, int row, float* out) {
  const WeightFormat format = matrix.format;
  const int groups = ceil_div(matrix.inputs, kGroup), output = row % kPanel;
  const uint8_t* panel = matrix.data + row / kPanel * panel_bytes(format, matrix.inputs);
  for (int g = 0; g < groups; ++g) {
    const uint8_t* tile = panel + g * tile_bytes(format);
    Group group;
    read_column(tile, format, output, group);
    if (is_rotated(format)) {
      const float scale =
          format == WeightFormat::int8
              ? load<float>(panel + groups * tile_bytes(format) + 4 * output)
              : __builtin_bit_cast(float,
                                   uint32_t{load<uint16_t>(tile + scales_at(format) + 2 * output)} << 16);
      hadamard(group);
      for (Floats& x : group) x *= scale;
      if (const float* balance = input_scales(matrix)) scale_group(group, balance + g * kGroup);
    }
    __builtin_memcpy(out + g * kGroup, group, sizeof group);
  }
}
