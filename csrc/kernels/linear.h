// Linear layers. A lane is one output, and its sum runs over the inputs in order.
//
// A panel is read once, a tile at a time. While a tile is in the L1 cache every row passes over
// it and a later tile is prefetched, so the same loop is bound by memory for few rows and by the
// multipliers for many.

// Covers the latency of memory at one core's share of the bandwidth. On Zen 5, half of it costs 8%
// at 16 rows, and twice as much, or prefetching only into L2, gains nothing.
constexpr size_t kPrefetchDistance = 8192;

using PanelSums = float[kPanel];

constexpr int kInputBytes = kInputPlanes * kGroup;  // Of one row's group of rounded inputs.
constexpr bool kSumsStartAtOffset = kDotKeepsOffset || kInputPlanes == 2;

template <int Vectors> ELINVAR_INLINE GroupScale round_inputs(const Floats* parts, int8_t* out) {
  Int8Range range;
  ELINVAR_UNROLL
  for (int i = 0; i < Vectors; ++i) range.include(parts[i]);
  const float scale = range.scale(), inverse = 1.0f / scale;
  Floats total = {};
  ELINVAR_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    const Floats rounded = round_scaled(parts[i], inverse);
    const Floats value = rounded - kRounder;
    if constexpr (kInputPlanes == 1) {
      store_low_bytes(out + i * kWidth, bits_of(rounded));
      total += value;
    } else {
      // The mask takes out a weight's offset, and for a negative input also turns w into -w - 1.
      // That product is short by the input's magnitude, which the group's offset gives back.
      const auto negative = value < 0;
      store_low_bytes(out + i * kWidth, bits_of(magnitude(value) + kRounder));
      store_low_bytes(out + kGroup + i * kWidth, negative ? splat(0x7fu) : splat(0x80u));
      total += negative ? value : Floats{};
    }
  }
  if (!kSumsStartAtOffset || scale != scale) return {scale, 0};
  return {scale, (kDotKeepsOffset ? -128 : -1) * static_cast<int32_t>(add_lanes(total))};
}

inline void pack_input(const float* x, const MatrixView& matrix, const PackedRows& packed, int row) {
  const int width = matrix.inputs;
  const WeightFormat format = matrix.format;
  const float* balance = input_scales(matrix);
  for (int g = 0; g < ceil_div(width, kGroup); ++g) {
    const size_t slot = static_cast<size_t>(g) * packed.rows + row;
    int8_t* bytes = static_cast<int8_t*>(packed.values) + slot * kInputBytes;
    Group group;
    load_group(x, g * kGroup, width, group);
    if (is_rotated(format)) {
      if (balance) scale_group(group, balance + g * kGroup);
      hadamard(group);
      packed.scales[slot] = round_inputs<kGroupVectors>(group, bytes);
    } else if (is_gguf(format)) {
      constexpr int kVectors = kGroupVectors / 2;
      packed.scales[2 * slot] = round_inputs<kVectors>(group, bytes);
      packed.scales[2 * slot + 1] = round_inputs<kVectors>(group + kVectors, bytes + kHalfGroup);
    } else {
      for (int i = 0; i < kGroupVectors; ++i)
        store(static_cast<float*>(packed.values) + slot * kGroup + i * kWidth, group[i]);
    }
  }
}

// The weights of input `k + Odd` for the vector of outputs at `output`; k is even.
template <WeightFormat Format, int Odd>
ELINVAR_INLINE Floats load_weights(const uint8_t* tile, int k, int output) {
  if constexpr (Format == WeightFormat::f32) {
    return load(tile + ((k + Odd) * kPanel + output) * 4);
  } else if constexpr (Format == WeightFormat::f16) {
    return load_f16(reinterpret_cast<const uint16_t*>(tile) + (k + Odd) * kPanel + output);
  } else {
    const Words pair = load<Words>(tile + k * kPanel * 2 + output * 4);
    return from_bits(Odd ? pair & 0xffff0000 : pair << 16);
  }
}

// sums[r][v] += inputs[r * stride] * weights[v]: the step of every float tile, in attention too.
template <int Rows, int Vectors, class Weights>
ELINVAR_INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], const float* inputs, size_t stride,
                                      Weights weights) {
  Floats loaded[Vectors];
  ELINVAR_UNROLL
  for (int v = 0; v < Vectors; ++v) loaded[v] = weights(v);
  ELINVAR_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Floats input = splat(inputs[r * stride]);
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = fused(input, loaded[v], sums[r][v]);
  }
}

// Calls `visit(r, v)` for each vector of a tile.
template <int Rows, int Vectors, class Visit> ELINVAR_INLINE void each_vector(Visit visit) {
  ELINVAR_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(r, v);
  }
}

template <WeightFormat Format, int Rows, int Lines>
ELINVAR_INLINE void multiply_floats(const uint8_t* tile, const float* inputs, PanelSums* sums,
                                    Prefetcher& ahead) {
  constexpr int kVectors = tile_vectors(Rows, kFloatTileSums);
  for (int first = 0; first < kPanel; first += kVectors * kWidth) {
    Floats held[Rows][kVectors];
    each_vector<Rows, kVectors>([&](int r, int v)
                                    ELINVAR_LAMBDA { held[r][v] = load(&sums[r][first + v * kWidth]); });
    ELINVAR_NO_UNROLL
    for (int k = 0; k < kGroup; k += 2) {
      ahead.advance<Lines>();
      add_outer_product(held, inputs + k, kGroup, [&](int v) ELINVAR_LAMBDA {
        return load_weights<Format, 0>(tile, k, first + v * kWidth);
      });
      asm("" : "+r"(tile));  // Reloading a bf16 pair is cheaper than the registers that would hold it.
      add_outer_product(held, inputs + k + 1, kGroup, [&](int v) ELINVAR_LAMBDA {
        return load_weights<Format, 1>(tile, k, first + v * kWidth);
      });
    }
    each_vector<Rows, kVectors>([&](int r, int v)
                                    ELINVAR_LAMBDA { store(&sums[r][first + v * kWidth], held[r][v]); });
  }
}

template <WeightFormat Format> constexpr int kScalesInGroup = is_gguf(Format) ? 2 : 1;

// The inputs that share a scale. `tile` is int8, whatever the format was.
template <WeightFormat Format, int Rows, int Lines>
ELINVAR_INLINE void multiply_integers(const uint8_t* tile, const uint16_t* weight_scales,
                                      const int8_t* inputs, const GroupScale* scales, PanelSums* sums,
                                      Prefetcher& ahead) {
  constexpr int kVectors = tile_vectors(Rows, kIntTileSums), kScales = kScalesInGroup<Format>;
  for (int first = 0; first < kPanel; first += kVectors * kWidth) {
    Ints dots[Rows][kVectors];
    each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
      dots[r][v] = splat(kSumsStartAtOffset ? scales[r * kScales].offset : 0);
    });
    ELINVAR_NO_UNROLL
    for (int k = 0; k < kGroup / kScales; k += 4) {
      ahead.advance<Lines>();
      each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
        // Two planes leave no registers to hold the weights, so each row loads them again.
        if (kInputPlanes == 2 && v == 0) asm("" : "+r"(tile));
        const Quads weights = to_quads(load<Words>(tile + k * kPanel + (first + v * kWidth) * 4));
        Words planes[kInputPlanes];
        ELINVAR_UNROLL
        for (int p = 0; p < kInputPlanes; ++p)
          planes[p] = splat(load<uint32_t>(inputs + r * kInputBytes + p * kGroup + k));
        dots[r][v] = dot_quads(dots[r][v], weights, planes);
      });
    }
    Floats tile_scales[kVectors] = {}, input_scales[Rows];
    if constexpr (Format != WeightFormat::int8) {
      ELINVAR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const uint16_t* from = weight_scales + first + v * kWidth;
        tile_scales[v] = is_gguf(Format) ? load_f16(from) : load_bf16(from);
      }
    }
    each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
      if (v == 0) input_scales[r] = splat(scales[r * kScales].scale);
      float* sum = &sums[r][first + v * kWidth];
      const Floats scale = Format == WeightFormat::int8 ? input_scales[r] : input_scales[r] * tile_scales[v];
      store(sum, fused(to_floats(dots[r][v]), scale, load(sum)));
    });
  }
}

// Widens a tile of nibbles to an int8 one, once for all rows.
template <WeightFormat Format> ELINVAR_INLINE void unpack_nibbles(const uint8_t* tile, uint8_t* widened) {
  uint8_t levels[16];
  for (int i = 0; i < 16; ++i) levels[i] = static_cast<uint8_t>(nibble_level(Format, i) + 128);
  constexpr int kQuadRow = kPanel * 4;
  for (int word = 0; word < kGroup / 8; ++word) {
    ELINVAR_UNROLL
    for (int at = 0; at < kQuadRow; at += sizeof(Words)) {
      const Words nibbles = load<Words>(tile + word * kQuadRow + at);
      store(widened + 2 * word * kQuadRow + at, look_up_bytes(levels, nibbles & 0x0f0f0f0f));
      store(widened + (2 * word + 1) * kQuadRow + at, look_up_bytes(levels, nibbles >> 4 & 0x0f0f0f0f));
    }
  }
}

// `Lines` are prefetched at each step of a tile, until the next tile of weights has been asked for.
template <WeightFormat Format, int Lines>
__attribute__((noinline)) void sum_panel(const PanelTask& task, const uint8_t* tile, PanelSums* sums) {
  const RowTiles<is_integer(Format) ? kIntTileRows : kFloatTileRows> row_tiles(task.rows);
  const int groups = ceil_div(task.matrix.inputs, kGroup);
  for (int g = 0; g < groups; ++g, tile += tile_bytes(Format)) {
    const size_t slot = static_cast<size_t>(g) * task.input.rows + task.first_row;
    Prefetcher ahead(tile + greater(kPrefetchDistance, tile_bytes(Format)), tile_bytes(Format));
    if constexpr (is_integer(Format)) {
      constexpr bool kNibbles = has_nibbles(Format);
      constexpr int kScales = kScalesInGroup<Format>;
      alignas(64) uint8_t widened[tile_bytes(WeightFormat::int8)];
      if (kNibbles) unpack_nibbles<Format>(tile, widened);
      const auto* weight_scales = reinterpret_cast<const uint16_t*>(tile + scales_at(Format));
      const int8_t* inputs = static_cast<const int8_t*>(task.input.values) + slot * kInputBytes;
      const GroupScale* scales = task.input.scales + slot * kScales;
      row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
        ELINVAR_NO_UNROLL
        for (int half = 0; half < kScales; ++half) {
          multiply_integers<Format, Rows, Lines>((kNibbles ? widened : tile) + half * kHalfGroup * kPanel,
                                                 weight_scales + half * kPanel,
                                                 inputs + row * kInputBytes + half * kHalfGroup,
                                                 scales + row * kScales + half, sums + row, ahead);
        }
      });
    } else {
      const float* inputs = static_cast<const float*>(task.input.values) + slot * kGroup;
      row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
        multiply_floats<Format, Rows, Lines>(tile, inputs + row * kGroup, sums + row, ahead);
      });
    }
  }
}

// The more tiles of rows share a tile of weights, the more thinly its prefetches are spread.
template <WeightFormat Format> void sum_panel(const PanelTask& task, const uint8_t* panel, PanelSums* sums) {
  constexpr int kSteps = is_integer(Format) ? kGroup / 4 : kGroup / 2;
  constexpr int kLines = ceil_div<int>(tile_bytes(Format) / kCacheLine, kSteps);
  constexpr int kRows = is_integer(Format) ? kIntTileRows : kFloatTileRows;
  if (task.rows <= kRows) return sum_panel<Format, kLines>(task, panel, sums);
  if (task.rows <= 3 * kRows) return sum_panel<Format, ceil_div(kLines, 2)>(task, panel, sums);
  sum_panel<Format, ceil_div(kLines, 4)>(task, panel, sums);
}

inline void finish_panel(const PanelTask& task, const uint8_t* channel_scales, const PanelSums* sums) {
  const int width = task.gated ? kPanel / 2 : kPanel;
  const float* bias = task.bias ? task.bias + task.panel * kPanel : nullptr;
  for (int row = 0; row < task.rows; ++row) {
    const auto output = [&](int at) ELINVAR_LAMBDA {
      Floats x = load(&sums[row][at]);
      if (channel_scales) x *= load(channel_scales + 4 * at);
      return bias ? x + load(bias + at) : x;
    };
    const int out_row = task.out_rows ? task.out_rows[task.first_row + row] : task.first_row + row;
    const size_t start = out_row * task.stride + task.panel * width;
    for (int at = 0; at < width; at += kWidth) {
      Floats x = output(at);
      if (task.activation != Activation::none) x = activated(x, task.activation);
      if (task.gated) x *= output(width + at);
      if (task.residual) x += load(task.residual + start + at);
      store(task.out + start + at, x);
    }
  }
}

inline void multiply_panel(const PanelTask& task) {
  const WeightFormat format = task.matrix.format;
  const size_t size = panel_bytes(format, task.matrix.inputs);
  const uint8_t* panel = task.matrix.data + task.panel * size;
  const uint8_t* channel_scales = format == WeightFormat::int8 ? panel + size - sizeof(PanelSums) : nullptr;
  alignas(64) PanelSums sums[kRowBlock];
  __builtin_memset(sums, 0, task.rows * sizeof(PanelSums));
  // No tile's prefetch covers the bytes that lie this far past the scales.
  if (channel_scales) Prefetcher(channel_scales + kPrefetchDistance, sizeof(PanelSums)).advance<4>();
  switch (format) {
    case WeightFormat::f32: sum_panel<WeightFormat::f32>(task, panel, sums); break;
    case WeightFormat::f16: sum_panel<WeightFormat::f16>(task, panel, sums); break;
    case WeightFormat::bf16: sum_panel<WeightFormat::bf16>(task, panel, sums); break;
    case WeightFormat::int8: sum_panel<WeightFormat::int8>(task, panel, sums); break;
    case WeightFormat::int4: sum_panel<WeightFormat::int4>(task, panel, sums); break;
    case WeightFormat::q8_0: sum_panel<WeightFormat::q8_0>(task, panel, sums); break;
    case WeightFormat::q4_0: sum_panel<WeightFormat::q4_0>(task, panel, sums); break;
  }
  finish_panel(task, channel_scales, sums);
}
