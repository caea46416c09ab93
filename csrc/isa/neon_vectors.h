// What neon.h and i8mm.h share: all but the dot products. scalar.h explains each name.

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kWidth = 4;
constexpr int kRegisters = 32;
// 6 rows by 4 vectors of sums, 4 of weights and 1 input fit 32 registers.
constexpr int kFloatTileRows = 6, kFloatTileSums = 24;
constexpr int kIntTileRows = 6, kIntTileSums = 24, kLevelTileSums = 24;
constexpr int kBlockTileVectors = 2, kBlockTileRows = 4;

ELINVAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ELINVAR_INLINE Floats to_floats(Ints x) { return vcvtq_f32_s32(x); }

ELINVAR_INLINE Floats load_int8(const int8_t* from) {
  int32_t bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return to_floats(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))))));
}

ELINVAR_INLINE void store_low_bytes(int8_t* to, Words x) {
  const uint16x4_t halves = vmovn_u32(x);
  const uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
  __builtin_memcpy(to, &bytes, sizeof bytes);
}

ELINVAR_INLINE Floats load_bf16(const uint16_t* from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}
ELINVAR_INLINE Floats load_f16(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
ELINVAR_INLINE void store_f16(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

template <int D> ELINVAR_INLINE Floats exchange_lanes(Floats x) {
  return __builtin_shufflevector(x, x, 0 ^ D, 1 ^ D, 2 ^ D, 3 ^ D);
}

ELINVAR_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
}
